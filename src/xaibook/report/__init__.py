"""From the long table to statistics, claims, tables and figures. Nothing here imports torch."""

from xaibook.report.claims import judge
from xaibook.report.figures import dot_plot
from xaibook.report.gallery import gallery
from xaibook.report.names import backbone_title, class_name, dataset_title, method_title
from xaibook.report.published import published
from xaibook.report.scores import Scores
from xaibook.report.tables import ledger_table, ranking_table, score_table, status_table, table

__all__ = [
    "Scores",
    "backbone_title",
    "class_name",
    "dataset_title",
    "dot_plot",
    "gallery",
    "judge",
    "ledger_table",
    "method_title",
    "published",
    "ranking_table",
    "score_table",
    "status_table",
    "table",
]

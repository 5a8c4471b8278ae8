"""From the long table to statistics, claims, tables and figures. Nothing here imports torch."""

from xaibook.report.charts import drawing, interval_plot, line_plot
from xaibook.report.claims import judge
from xaibook.report.comparisons import anova_table, cohens_d, estimate, least, paired_table
from xaibook.report.figures import dot_plot
from xaibook.report.gallery import gallery
from xaibook.report.names import backbone_title, class_name, dataset_title, method_title
from xaibook.report.published import published
from xaibook.report.rows import over_seeds, select
from xaibook.report.scores import Scores
from xaibook.report.tables import ledger_table, ranking_table, score_table, status_table, table

__all__ = [
    "Scores",
    "anova_table",
    "backbone_title",
    "class_name",
    "cohens_d",
    "dataset_title",
    "dot_plot",
    "drawing",
    "estimate",
    "gallery",
    "interval_plot",
    "judge",
    "least",
    "ledger_table",
    "line_plot",
    "method_title",
    "over_seeds",
    "paired_table",
    "published",
    "ranking_table",
    "score_table",
    "select",
    "status_table",
    "table",
]

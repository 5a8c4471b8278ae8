"""From the long table to statistics, claims, tables and figures. Nothing here imports torch."""

from xaibook.report.charts import agreement_plot, dot_plot, grid_plot, interval_plot, line_plot
from xaibook.report.claims import Baseline, judge
from xaibook.report.comparisons import (
    attack_readings,
    bootstrap,
    cohens_d,
    detection,
    detection_curve,
    detection_gap,
    estimate,
    lead,
    least,
    pairwise_estimate,
    rate,
)
from xaibook.report.diagrams import diagram
from xaibook.report.figures import drawing
from xaibook.report.gallery import concept_picture, deletion_explorer, gallery, sampling_picture
from xaibook.report.ledger import ledger_table, verdict_list
from xaibook.report.names import backbone_title, class_name, dataset_title, method_title
from xaibook.report.published import beside_published, published, published_cells
from xaibook.report.relations import rank_flow, scatter_plot
from xaibook.report.rows import by_seed, correct, hits, over_seeds, select, with_seeds
from xaibook.report.scores import Scores, by_method, leads
from xaibook.report.significance import (
    anova_table,
    detectable_gap,
    friedman_table,
    paired_table,
    rank_agreement,
    rank_plot,
    seed_table,
)
from xaibook.report.statistics import Estimate, seed_estimate
from xaibook.report.tables import Table, published_table, ranking_table, score_table, status_table, table

__all__ = [
    "Baseline", "Estimate", "Scores", "Table", "agreement_plot", "anova_table", "attack_readings",
    "backbone_title", "beside_published", "bootstrap", "by_method", "by_seed", "class_name", "cohens_d",
    "concept_picture", "correct", "dataset_title", "deletion_explorer", "detectable_gap", "detection",
    "detection_curve", "detection_gap", "diagram", "dot_plot", "drawing", "estimate", "friedman_table",
    "gallery", "grid_plot", "hits", "interval_plot", "judge", "lead", "leads", "least", "ledger_table",
    "line_plot", "method_title", "over_seeds", "paired_table", "pairwise_estimate", "published",
    "published_cells", "published_table", "rank_agreement", "rank_flow", "rank_plot", "ranking_table", "rate",
    "sampling_picture", "scatter_plot", "score_table", "seed_estimate", "seed_table", "select",
    "status_table", "table", "verdict_list", "with_seeds",
]  # fmt: skip

"""Explain vision models, and test the explanations against controls."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from xaibook.moved import MovedModules

if TYPE_CHECKING:
    from xaibook.datasets.catalog import load_dataset, register_dataset
    from xaibook.datasets.sample import Dataset, Sample
    from xaibook.errors import XaibookError
    from xaibook.experiments.audit import audit
    from xaibook.experiments.shapley import train_shapley
    from xaibook.experiments.studies import Outcome, Study
    from xaibook.experiments.training import register_network
    from xaibook.explainers.method import explain
    from xaibook.metrics.metric import score
    from xaibook.models.loading import load_model
    from xaibook.own.comparing import compare
    from xaibook.own.run import audit_report
    from xaibook.papers.ascent.model import ConceptModel
    from xaibook.papers.fact.measures import concept_consistency
    from xaibook.papers.fact.traces import Fact
    from xaibook.publish.chapter import Chapter

__all__ = [
    "Chapter", "ConceptModel", "Dataset", "Fact", "Outcome", "Sample", "Study", "XaibookError", "audit",
    "audit_report", "compare", "concept_consistency", "explain", "load_dataset", "load_model",
    "register_dataset", "register_network", "score", "train_shapley",
]  # fmt: skip

# Imported on first use: torch takes seconds to load, and the command line rarely needs it.
_HOMES = {
    "Chapter": "publish.chapter",
    "ConceptModel": "papers.ascent.model",
    "Dataset": "datasets.sample",
    "Fact": "papers.fact.traces",
    "Outcome": "experiments.studies",
    "Sample": "datasets.sample",
    "Study": "experiments.studies",
    "XaibookError": "errors",
    "audit": "experiments.audit",
    "audit_report": "own.run",
    "compare": "own.comparing",
    "concept_consistency": "papers.fact.measures",
    "explain": "explainers.method",
    "load_dataset": "datasets.catalog",
    "load_model": "models.loading",
    "register_dataset": "datasets.catalog",
    "register_network": "experiments.training",
    "score": "metrics.metric",
    "train_shapley": "experiments.shapley",
}
sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("xaibook")
    if name not in _HOMES:
        raise AttributeError(f"module 'xaibook' has no attribute {name!r}")
    return getattr(import_module(f"xaibook.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

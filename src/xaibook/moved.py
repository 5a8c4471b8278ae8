"""Keep importing the dotted paths that a released manual names, although their modules lie elsewhere."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "xaibook.models.bcosify": "xaibook.papers.fact.bcosify",
    "xaibook.models.classifying": "xaibook.experiments.classifying",
    "xaibook.models.shapley": "xaibook.experiments.shapley_fitting",
    "xaibook.models.families": "xaibook.papers.transfer.families",
    "xaibook.models.networks": "xaibook.papers.wafer.networks",
    "xaibook.experiments.bcos_study": "xaibook.papers.fact.bcos_study",
    "xaibook.experiments.consistency_study": "xaibook.papers.fact.consistency_study",
    "xaibook.experiments.deletion_study": "xaibook.papers.fact.concept_studies",
    "xaibook.experiments.dictionary_study": "xaibook.papers.fact.dictionary_study",
    "xaibook.experiments.naming_study": "xaibook.papers.fact.concept_studies",
}


class MovedModules:
    """An import finder and loader that answers an old path with the module itself."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])

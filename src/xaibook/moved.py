"""Keep importing the dotted paths that a released manual names, now that their modules lie elsewhere."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_FACT_STUDIES = ("bcos", "consistency", "deletion", "dictionary", "naming")
MOVED = {
    "xaibook.models.bcosify": "xaibook.papers.fact.bcosify",
    "xaibook.models.families": "xaibook.papers.transfer.families",
    "xaibook.models.networks": "xaibook.papers.wafer.networks",
    **{f"xaibook.experiments.{name}_study": f"xaibook.papers.fact.{name}_study" for name in _FACT_STUDIES},
}


class MovedModules:
    """An import finder and loader that answers an old path with the module itself."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])

"""What one paper alone needs, in a folder for each. Nothing below this layer imports it."""

import pkgutil
from importlib import import_module


def load() -> None:
    """Import every paper's modules, which register their studies, networks and data sets by name."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        import_module(module.name)

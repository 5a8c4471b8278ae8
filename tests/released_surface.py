"""What a release offered to programs, and the keys under which it stored things.

released/surface.json is this program's output at version 0.1.0 (commit 6e11dc3): never rewrite it.
"""

import inspect
import json
import pkgutil
import re
import sys

import typer

import xaibook as xb
from xaibook import cli, paths, report, settings
from xaibook.datasets.catalog import DATASETS
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.catalog import METRICS
from xaibook.publish.notebooks import chapters

NOT_OFFERED = ["xaibook.ConceptModel.read"]  # the manual lists the members that are
REACHED_THROUGH_OBJECTS = {
    "xaibook.Chapter": "audit train study command has_data origin conclude",
    "xaibook.experiments.studies.Outcome": "model state",
    "xaibook.experiments.training.Trained": "name has_weights model",
    "xaibook.experiments.bcos_study.BcosStudy": "photos",
}


def signature(function):
    """Each argument's default, or "required". Positional ones also give their place."""
    if not callable(function) or (isinstance(function, type) and issubclass(function, Exception)):
        return {}
    return {
        name: {
            "default": "required" if argument.default is argument.empty else repr(argument.default),
            "place": place if argument.kind is argument.POSITIONAL_OR_KEYWORD else None,
        }
        for place, (name, argument) in enumerate(inspect.signature(function).parameters.items())
        if argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL)
    }


def defaults(function):
    return {name: repr(setting.default) for name, setting in settings.declared(function).items()}


def flags(command=None, prefix="xaibook"):
    command = command or typer.main.get_command(cli.app)
    yield from (f"{prefix} {flag}" for option in command.params for flag in option.opts)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield f"{prefix} {name}"
        yield from flags(subcommand, f"{prefix} {name}")


def surface():
    manual = "".join(page.read_text() for page in (paths.project_dir() / "book/manual").glob("*.md"))
    names = [f"xaibook.{name}" for name in xb.__all__] + [f"xaibook.report.{name}" for name in report.__all__]
    classes = [name for name in names if isinstance(pkgutil.resolve_name(name), type)]
    names += [
        f"{name}.{member}"
        for name in classes
        for member, value in vars(pkgutil.resolve_name(name)).items()
        if inspect.isfunction(value) and not member.startswith("_") and f"{name}.{member}" not in NOT_OFFERED
    ]
    names += [
        f"{name}.{member}" for name, members in REACHED_THROUGH_OBJECTS.items() for member in members.split()
    ]
    documented = set(re.findall(r"\.\. auto(?:function|class):: (xaibook[\w.]+)", manual)) - set(names)
    return {
        "signatures": {name: signature(pkgutil.resolve_name(name)) for name in sorted(set(names))},
        "settings": {name: defaults(pkgutil.resolve_name(name)) for name in sorted(documented)},
        "data sets": {name: defaults(entry.function()) for name, entry in DATASETS.items()},
        "versions": {name: entry.version for name, entry in (METHODS | METRICS).items()},
        "flags": sorted(flags()),
        "parameters": {name: sorted(notebook.profiles()["book"]) for name, notebook in chapters().items()},
    }


if __name__ == "__main__":
    json.dump(surface(), sys.stdout, separators=(",", ":"))

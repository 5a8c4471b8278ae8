"""A notebook's parameters, checked here because papermill accepts any name and passes "false" as text."""

import ast
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from xaibook.errors import InputError, unknown

Profiles = Mapping[str, Mapping[str, Any]]

# Parameters of every chapter. They say how to run it, and only precision changes a result.
HOW_TO_RUN: dict[str, Any] = {
    "profile": "book",
    "mode": None,
    "device": "auto",
    "batch_size": None,
    "precision": "fp32",
    "scheduler": None,
    "results_dir": None,
}
MODES = ("replay", "compute", "extend")
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Parameters:
    profile: str
    mode: str
    device: str
    batch_size: int | None
    precision: str
    scheduler: str | None
    results_dir: str | None
    values: dict[str, Any]  # the experiment's own, from the profile unless changed
    changes: dict[str, Any]

    def command(self, chapter: str, **more: Any) -> str:
        """The command that computes the chapter at these parameters."""
        words = ["xaibook", "run", chapter] + (["--profile", self.profile] if self.profile != "book" else [])
        words += ["--precision", self.precision] if self.precision != "fp32" else []
        for name, value in (self.changes | more).items():
            words += ["-p", name, as_text(value)]
        return shlex.join(words)


def resolve(profiles: Profiles, given: Mapping[str, Any]) -> Parameters:
    """Check `given`, and fill in the rest from its profile. None stands for the default."""
    for name in given:
        if name not in HOW_TO_RUN and name not in profiles["book"]:
            raise unknown("parameter", name, [*HOW_TO_RUN, *profiles["book"]])
    given = HOW_TO_RUN | {name: value for name, value in given.items() if value is not None}
    profile = given["profile"]
    if profile not in profiles:
        raise unknown("profile", profile, profiles)
    defaults = {**profiles["book"], **profiles[profile]}
    values = {name: _like(default, name, given.get(name, default)) for name, default in defaults.items()}
    changes = {name: value for name, value in values.items() if value != defaults[name]}
    precision = given["precision"]
    if precision not in ("fp32", "bf16"):
        raise unknown("precision", precision, ["fp32", "bf16"])
    mode = given["mode"] or (
        "replay" if (profile, precision) == ("book", "fp32") and not changes else "compute"
    )
    if mode not in MODES:
        raise unknown("mode", mode, MODES)
    batch_size = None if given["batch_size"] is None else _like(1, "batch_size", given["batch_size"])
    results_dir = None if given["results_dir"] is None else str(given["results_dir"])
    return Parameters(
        profile,
        mode,
        str(given["device"]),
        batch_size,
        precision,
        given["scheduler"],
        results_dir,
        values,
        changes,
    )


def as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _like(default: Any, name: str, value: Any) -> Any:
    """`value`, which may be text from a command line, in the type of `default`."""
    if isinstance(default, list):
        items = value if isinstance(value, list | tuple) else str(value).strip("[] ").split(",")
        cleaned = [item.strip("'\" ") if isinstance(item, str) else item for item in items]
        return [_like(default[0] if default else "", name, item) for item in cleaned if item != ""]
    if isinstance(default, str):
        return str(value)
    try:
        if isinstance(default, bool):
            return _FLAGS[str(value).lower()]
        number = type(default)(str(value))
        if 0 <= number < float("inf"):
            return number
    except (KeyError, ValueError):
        pass
    wanted = {bool: "true or false", int: "a whole number, 0 or more", float: "a number, 0 or more"}
    raise InputError(f"The parameter {name} must be {wanted[type(default)]}, not {value!r}.")


def injected_names(cells: Iterable[str]) -> list[str]:
    """The names that papermill's own cell assigns, given the sources of the cells run so far."""
    return [
        target.id
        for source in cells
        if source.startswith("# Parameters\n")
        for statement in ast.parse(source).body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    ]

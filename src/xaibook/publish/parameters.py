"""A notebook's parameters, checked here because papermill accepts any name and passes "false" as text."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

from xaibook.errors import unknown
from xaibook.settings import parsed

Profiles = Mapping[str, Mapping[str, Any]]
MODES = ("replay", "compute", "extend")


@dataclass(frozen=True)
class Parameters:
    values: dict[str, Any]  # the experiment's own, from the profile unless changed
    changes: dict[str, Any]
    # The rest are those of every chapter. They say how to run it, and only precision changes a result.
    profile: str = "book"
    mode: str | None = None
    device: str = "auto"
    batch_size: int | None = None
    precision: str = "fp32"
    scheduler: str | None = None
    results_dir: str | None = None

    def as_recorded(self) -> bool:
        return self.profile == "book" and self.precision == "fp32" and not self.changes

    def command(self, chapter: str, **more: Any) -> str:
        """Write the command that computes the chapter at these parameters."""
        words = ["xaibook", "run", chapter] + (["--profile", self.profile] if self.profile != "book" else [])
        words += ["--precision", self.precision] if self.precision != "fp32" else []
        for name, value in (self.changes | more).items():
            words += ["-p", name, as_text(value)]
        return shlex.join(words)


HOW_TO_RUN = {field.name: field.default for field in fields(Parameters) if field.default is not MISSING}


def resolve(profiles: Profiles, given: Mapping[str, Any]) -> Parameters:
    """Check `given`, and fill in the rest from its profile. None stands for the default."""
    for name in given:
        if name not in HOW_TO_RUN and name not in profiles["book"]:
            raise unknown("parameter", name, [*HOW_TO_RUN, *profiles["book"]])
    given = HOW_TO_RUN | {name: value for name, value in given.items() if value is not None}
    for name, choices in {"profile": list(profiles), "precision": ["fp32", "bf16"]}.items():
        if given[name] not in choices:
            raise unknown(name, given[name], choices)
    if given["mode"] and given["mode"] not in MODES:
        raise unknown("mode", given["mode"], MODES)
    defaults = {**profiles["book"], **profiles[given["profile"]]}
    values = {name: parsed(name, given.get(name, default), default) for name, default in defaults.items()}
    changes = {name: value for name, value in values.items() if value != defaults[name]}
    how: dict[str, Any] = {name: given[name] for name in HOW_TO_RUN}
    for name, like in {"device": "", "batch_size": 1, "results_dir": ""}.items():
        if how[name] is not None:
            how[name] = parsed(name, how[name], like)
    chosen = Parameters(values, changes, **how)
    return replace(chosen, mode=chosen.mode or ("replay" if chosen.as_recorded() else "compute"))


def as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def injected_names(cells: Iterable[str]) -> list[str]:
    """List the names that papermill's own cell assigns, given the sources of the cells run so far."""
    injected = "\n".join(source for source in cells if source.startswith("# Parameters\n"))
    return re.findall(r"^(\w+) = ", injected, re.MULTILINE)

"""HTML that Jupyter, Colab and the book all show. A template escapes every value that is not `Markup`."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

TEMPLATES = Environment(
    loader=PackageLoader("xaibook", "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, /, **values: object) -> Markup:
    """Fill `templates/<template>` with `values`."""
    return Markup(TEMPLATES.get_template(template).render(values))


@dataclass(frozen=True, repr=False)
class Shown:
    """A cell's output: HTML, and a caption in plain text.

    A subclass passes its `body` alone, and `html` adds the caption to it. A plain `Shown` is complete
    as given, so its caption only stands in where HTML cannot be shown.
    """

    kind: ClassVar[str] = "Figure"  # or "Table"
    body: str
    caption: str
    label: str = field(default="", kw_only=True)  # the start of the caption that is set in bold

    @property
    def html(self) -> str:
        """The body with its caption."""
        if type(self) is Shown and not self.label:
            return self.body
        return str(render("captioned.html", shown=self))

    def numbered(self, label: str) -> Self:
        """Return a copy whose caption starts with `label`, such as "Figure 3", and a full stop, in bold."""
        label = f"{label.rstrip('.')}."
        words = self.caption.removeprefix(self.label).strip()
        return replace(self, label=label, caption=f"{label} {words}".strip())

    def _repr_html_(self) -> str:
        # Dollar signs in a name must not start maths.
        return f'<div class="xb-output tex2jax_ignore mathjax_ignore">{self.html}</div>'

    def __repr__(self) -> str:
        return self.caption


def duration(seconds: float) -> str:
    """Write a rough time, such as "25 minutes"."""
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{float(f'{seconds / length:.2g}'):,g} {unit}"
    return f"{max(2, seconds):.0f} seconds"

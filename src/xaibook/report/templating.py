"""Render the package's HTML templates. Every value is escaped unless it is `Markup`."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

_TEMPLATES = Environment(
    loader=PackageLoader("xaibook", "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, /, **values: object) -> Markup:
    """Fill `templates/<template>` with `values`."""
    return Markup(_TEMPLATES.get_template(template).render(values))


def macros(template: str) -> Any:
    """Return the macros of `templates/<template>`, as attributes to call."""
    return _TEMPLATES.get_template(template).module

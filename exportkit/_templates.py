"""Filling in the Jinja templates of pages and scripts, which lie beside the code that uses them."""

from __future__ import annotations

from importlib import resources
from typing import Any

import jinja2


def filled_template(package: str, name: str, /, **variables: Any) -> str:
    """The file `name` of a package, filled in. In an `.html` file, every value is escaped."""
    template: jinja2.Template = jinja2.Template(
        resources.files(package).joinpath(name).read_text(encoding="utf-8"),
        autoescape=name.endswith(".html"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return template.render(variables)

"""The Jinja environment of nbuild's templates and those of its backends."""

from functools import cache
from importlib.resources import files

import jinja2

from nbuild.backends.registry import get_registry
from nbuild.emit.c_text import escape_comment, format_string_literal
from nbuild.ir.shapes import get_max_shape, get_min_shape


@cache
def get_environment() -> jinja2.Environment:
    """Return the environment. A template's name is `bundle/...`, or `ID/...` for a backend."""
    directories = {backend.id: backend.templates for backend in get_registry().list_backends()}
    directories["bundle"] = files("nbuild.templates") / "bundle"
    loaders = {prefix: jinja2.FileSystemLoader(str(path)) for prefix, path in directories.items()}
    environment = jinja2.Environment(
        loader=jinja2.PrefixLoader(loaders),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
    )
    environment.filters |= {"literal": format_string_literal, "comment": escape_comment}
    environment.filters |= {"max_shape": get_max_shape, "min_shape": get_min_shape}
    return environment

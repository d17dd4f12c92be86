"""Sphinx's settings, and the part of the API reference that gathers an operator's arguments from its base classes."""

import inspect
import re

from sphinx.application import Sphinx
from sphinx.util import logging

import airflow_agentrft

project = "airflow-agentrft"
release = airflow_agentrft.__version__
html_title = f"{project} {release}"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx_copybutton"]
myst_heading_anchors = 3
default_role = "code"
add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True

html_theme = "furo"
html_show_copyright = False
html_show_sourcelink = False

PARAMETER = re.compile(r"^:param (\w+): (.*(?:\n +.*)*)", re.MULTILINE)


def is_operator(value: object) -> bool:
    return inspect.isclass(value) and hasattr(value, "template_fields")


def our_classes(operator: type) -> list[type]:
    return [base for base in operator.__mro__ if base.__module__.startswith("airflow_agentrft.")]


def arguments_of(operator: type) -> dict[str, inspect.Parameter]:
    """Every argument that the provider adds to Airflow's, the operator's own first."""
    found: dict[str, inspect.Parameter] = {}
    for base in our_classes(operator):
        if "__init__" in vars(base):
            for name, each in inspect.signature(base.__init__).parameters.items():
                if each.kind is each.KEYWORD_ONLY:
                    found.setdefault(name, each)
    return found


def list_arguments(app: Sphinx, what: str, name: str, operator: type, options: object, lines: list[str]) -> None:
    if not is_operator(operator):
        return
    texts: dict[str, str] = {}
    for base in reversed(our_classes(operator)):
        texts |= dict(PARAMETER.findall(inspect.cleandoc(base.__doc__ or "")))
    lines[:] = [*PARAMETER.sub("", "\n".join(lines)).strip().splitlines(), ""]
    for argument, each in sorted(arguments_of(operator).items(), key=lambda pair: pair[1].default is not pair[1].empty):
        if argument not in texts:
            logging.getLogger(__name__).warning("No docstring of %s or its bases describes `%s`.", name, argument)
        facts = ["Required."] if each.default is each.empty else []
        # autodoc_preserve_defaults wraps some defaults in an object, so None is known only by its text.
        if each.default is not each.empty and repr(each.default) != "None":
            facts.append(f"Default: ``{each.default!r}``.")
        facts += [] if argument in operator.template_fields else ["Not templated."]
        lines.append(f":param {argument}: {' '.join([*texts.get(argument, '').split(), *facts])}")


def shorten_signature(app: Sphinx, what: str, name: str, value: object, *rest: object) -> tuple[str, None] | None:
    if not is_operator(value):
        return None
    required = [name for name, each in arguments_of(value).items() if each.default is each.empty]
    return f"(*, {', '.join(['task_id', *required, '**kwargs'])})", None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", list_arguments)
    app.connect("autodoc-process-signature", shorten_signature)

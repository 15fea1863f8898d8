"""Checks the variables that users give to a chat template. Imports no torch."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes

from paceline.errors import PacelineError, first_line

TemplateKwargs = Mapping[str, Any]

_RESERVED = re.compile(
    r"""(?x) messages | tools | documents | conversations? | chat_template | self
    | add_generation_prompt | continue_final_message | raise_exception | strftime_now
    | (bos|eos|unk|sep|pad|cls|mask)_token | sanitize_control_tokens | tokenize(r_kwargs)?
    | padding | truncation | max_length | return_(tensors|dict|assistant_tokens_mask)"""
)
"""Transformers gives these to a template itself, or takes them as options of its own."""
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


def check_kwargs(template: str | dict[str, str] | None, kwargs: TemplateKwargs) -> None:
    """Raises for a variable that could never apply to a tokenizer's `chat_template`."""
    if not kwargs:
        return
    known = variables_of(template)
    if (key := next((key for key in kwargs if key not in known), None)) is not None:
        cause = "cannot be set" if _RESERVED.fullmatch(key) else "is not read by the chat template"
        raise PacelineError(f"chat_template_kwargs: {key[:100]!r} {cause}")
    if not isinstance(kwargs.get("enable_thinking", False), bool):  # The text "false" is true.
        raise PacelineError("chat_template_kwargs: enable_thinking must be true or false")


def variables_of(template: str | dict[str, str] | None) -> frozenset[str]:
    """Returns the variables that a template, or one of several named ones, takes from a user."""
    sources = template.values() if isinstance(template, dict) else [template or ""]
    return frozenset().union(*map(_variables_in, sources))


@functools.lru_cache(maxsize=8)
def _variables_in(source: str) -> frozenset[str]:
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        tree = environment.parse(_GENERATION_TAG.sub("", source))
        names = jinja2.meta.find_undeclared_variables(tree)
    except jinja2.TemplateError as error:
        raise PacelineError(f"the chat template is not valid: {first_line(error)}") from None
    # Jinja also counts a name that the template sets in a branch before it ever reads it.
    first_use = {use.name: use.ctx for use in reversed(list(_names_in(tree)))}
    return frozenset(n for n in names if first_use.get(n) == "load" and not _RESERVED.fullmatch(n))


def _names_in(node: nodes.Node) -> Iterator[nodes.Name]:
    """Yields each use of a name, in the order of evaluation, but not what macros set."""
    if isinstance(node, nodes.Name):
        yield node
    is_assignment, is_macro = isinstance(node, nodes.Assign), isinstance(node, nodes.Macro)
    for child in list(node.iter_child_nodes())[:: -1 if is_assignment else 1]:
        yield from (use for use in _names_in(child) if use.ctx == "load" or not is_macro)

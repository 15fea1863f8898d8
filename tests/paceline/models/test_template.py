"""The variables that a user may give to a chat template."""

import inspect

import pytest
import transformers

from paceline.errors import PacelineError
from paceline.models.template import check_kwargs, variables_of


def test_a_template_reads_the_variables_that_it_does_not_make_itself():
    template = (
        "{% macro f() %}{% set style = 1 %}{% endmacro %}"
        "{% set effort = effort | default('low') %}{% set own = 1 %}{# noted #}written"
        "{% for m in messages %}{% generation %}{{ m.thinking ~ own ~ style }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ bos_token }}"
        "{% if tools %}{% set thinking = 1 %}{% endif %}{{ thinking }}"
    )
    assert variables_of(template) == {"effort", "style"}
    assert variables_of({"default": "{{ a }}", "tool_use": "{{ b }}"}) == {"a", "b"}


def test_no_variable_replaces_an_argument_of_transformers():
    base = transformers.PreTrainedTokenizerBase
    renderer = transformers.utils.chat_template_utils.render_jinja_template
    functions = base.apply_chat_template, renderer
    names = {name for f in functions for name in inspect.signature(f).parameters} - {"kwargs"}
    for name in {*names, *base.SPECIAL_TOKENS_ATTRIBUTES, "messages"}:
        with pytest.raises(PacelineError, match=f"'{name}' cannot be set"):
            check_kwargs(f"{{{{ {name} }}}}", {name: 1})


@pytest.mark.parametrize(
    ("template", "value", "cause"),
    [
        (None, False, "not read"),
        ("{{ enable_thinking }}", "false", "true or false"),
        ("{{ enable_thinking", False, "not valid"),
    ],
)
def test_a_variable_that_could_never_apply_is_refused(template, value, cause):
    with pytest.raises(PacelineError, match=cause):
        check_kwargs(template, {"enable_thinking": value})

"""A template that would take all the time or memory there is gets a refusal that states the limit."""

from datetime import datetime

import pytest

from moezoo.errors import ModelError
from moezoo.tokenizer import templates

LOOP = "{% for i in range(99999) %}"
GROWING = "{% set n = namespace(s='ab') %}{% for i in range(99) %}{% set n.s = GROWN %}{% endfor %}{{ n.s }}"
GROWN = ("n.s + n.s", "n.s ~ n.s", "[n.s, n.s]", "n.s.replace('a', 'aa')", "'%s%s' % (n.s, n.s)")
HUGE = (
    "'a' * 10**12",
    "'a' | center(10**12)",
    "'a'.ljust(10**12)",
    "'%999999999999s' % 1",
    "[1] | tojson(indent=10**12)",
)


def render(text):
    return templates.compile_template(text, "t.jinja", datetime(2031, 4, 5))()


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (LOOP * 2 + "{% endfor %}" * 2, "loops over 1,000 times"),
        (LOOP + "{% for j in range(99999) if false %}" + "{% endfor %}" * 2, "loops over"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}", "loops over"),
        ("{% set s = 'a' * 9999 %}{% for i in range(99) %}{{ s }}{% endfor %}", "text of over 65,536 characters"),
        *((GROWING.replace("GROWN", grown), "over [\\d,]+ characters") for grown in GROWN),
        *((f"{{{{ {huge} }}}}", "text of over") for huge in HUGE),
        ("{{ 9 ** (9 ** 9) }}", "number of over 4,096 bits"),
        ("{{ " + "(" * 999 + "1" + ")" * 999 + " }}", "nested too deeply"),
        ("{% if 1 %}" * 999 + "{% endif %}" * 999, "nested too deeply"),
        (LOOP * 30 + "{% endfor %}" * 30, "nested too deeply"),
        ("a" * 2**19, "has over 262,144 characters"),
    ],
    ids=lambda text: text[-40:],
)
def test_a_template_past_a_limit_is_refused(monkeypatch, text, limit):
    for name, value in {"MAX_STEPS": 1000, "MAX_OUTPUT": 2**16, "MAX_CHARACTERS": 2**19}.items():
        monkeypatch.setattr(templates, name, value)
    with pytest.raises(ModelError, match=f"t.jinja .*{limit}"):
        render(text)


@pytest.mark.parametrize(
    "text",
    [
        "{% for i in [1] %}" * 16 + "1" + "{% endfor %}" * 16,
        "{% if 1 %}" * 40 + "1" + "{% endif %}" * 40,
        "{{ " + "(" * 40 + "1" + ")" * 40 + " }}",
        "{% filter upper | trim %}{% set x | trim %} 1 {% endset %}{{ x }}{% endfilter %}",
        "{{ ('%d' | format(10**12))[:1] }}",
    ],
    ids=["loops", "conditions", "brackets", "filter blocks", "format"],
)
def test_a_template_within_the_limits_runs(text):
    assert render(text) == "1"

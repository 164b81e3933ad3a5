"""Templates of our own, each with one quirk that loses text or refuses an ordinary history."""

# ruff: noqa: E501

import functools

from tests.support.rendering import tiny_renderer

_TEXT = "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}{{ p.text }}|{% endfor %}{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"


def _template(*, check="", head="", loop="messages", text=_TEXT, calls=_CALLS):
    return (
        f"{check}{head}{{% for m in {loop} %}}<|im_start|>{{{{ m.role }}}}\n{text}{calls}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _refusing(condition, loop="messages"):
    return _template(
        check=f"{{% for m in {loop} %}}{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{{% endfor %}}"
    )


def _except_for(condition, text):
    return _template(text=f"{{% if {condition} %}}{text}{{% else %}}{_TEXT}{{% endif %}}")


MENDABLE = {
    "last part of a reply": _except_for(
        "m.role == 'assistant' and m.content is not string", "{{ m.content[-1].text }}"
    ),
    "first part, always": _template(text="{{ m.content[0].text }}"),
    "parts but for the system": _template(
        text="{% if m.role == 'system' %}{{ m.content }}{% else %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}"
    ),
    "parts as JSON": _template(text="{{ m.content if m.content is string else m.content | tojson }}"),
    "parts only without tools": _except_for("tools", "{{ m.content }}"),
    "names developer": _template(loop="messages if m.role != 'developer'"),
    "refuses system": _refusing("m.role == 'system'"),
    "drops system": _template(loop="messages if m.role != 'system'"),
    "drops system with tools": _template(loop="messages if m.role != 'system' or not tools"),
    "last system wins": _template(
        head="{% for m in (messages | selectattr('role', 'eq', 'system') | list)[-1:] %}"
        + _TEXT
        + "{% endfor %}",
        loop="messages if m.role != 'system'",
    ),
    "system twice": _template(
        head="{% for m in messages[:1] if m.role == 'system' %}" + _TEXT + "{% endfor %}"
    ),
    "first call only": _template(calls=_CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
    "first result only": _except_for("m.role == 'tool' and loop.previtem.role == 'tool'", ""),
    "drops a repeated role": _except_for(
        "m.role != 'tool' and not loop.first and loop.previtem.role == m.role", ""
    ),
    "no role twice": _refusing("m.role != 'tool' and not loop.first and loop.previtem.role == m.role"),
    "user first, and never empty": _refusing(
        "(loop.first and m.role != 'user') or (m.role == 'user' and not m.content)",
        "messages if m.role != 'system'",
    ),
    "results need names": _refusing("m.role == 'tool' and not m.name"),
    "calls need results": _refusing("m.tool_calls and not loop.last and loop.nextitem.role != 'tool'"),
}
LOSSY = {
    "keeps ten messages": _template(loop="messages[-10:]"),
    "keeps the last result": _except_for("m.role == 'tool' and not loop.last", "(old)"),
    "shortens long text": _template(text="{{ m.content[:5000] }}"),
}


@functools.cache
def odd_renderer(name):
    return tiny_renderer(model={"template": (MENDABLE | LOSSY)[name]}, fast_engines=False)

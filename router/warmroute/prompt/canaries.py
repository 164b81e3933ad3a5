"""Sample conversations that the router and a worker both render, to check that they agree.

They avoid every case in which our normalization differs from vLLM's on purpose.
"""

from warmroute.prompt.jinja.probes import SAMPLE_TOOL
from warmroute.request import Conversation, JsonObject

_SYSTEM = {"role": "system", "content": "You explain words."}
_QUESTION = {"role": "user", "content": "What does the word harbour mean?"}
_ANSWER = {"role": "assistant", "content": "A sheltered place for ships, or 港口."}
_FOLLOW_UP = {"role": "user", "content": "And jetty?\nBe brief, s'il vous plaît."}
_CALL = {
    "id": "abcde6789",
    "type": "function",
    "function": {"name": "look_up", "arguments": '{"word": "café", "count": 2}'},
}
_TOOL_TURN: list[JsonObject] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "A small restaurant."},
]


def candidates(template_arguments: JsonObject) -> list[Conversation]:
    return [
        Conversation(messages=[_QUESTION], template_arguments=template_arguments),
        Conversation(
            messages=[_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP], template_arguments=template_arguments
        ),
        Conversation(
            messages=[_SYSTEM, _QUESTION, *_TOOL_TURN],
            tools=[SAMPLE_TOOL],
            template_arguments=template_arguments,
        ),
    ]

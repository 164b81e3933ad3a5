"""Models that only the worker can render."""

from warmroute.prompt.encoding.encoder import PromptEncoder
from warmroute.prompt.encoding.ids import Encoded
from warmroute.prompt.jinja.sandbox import to_json
from warmroute.prompt.messages.calls import arguments_text
from warmroute.prompt.messages.chat import Chat
from warmroute.prompt.renderers.base import EncodeOptions, Format
from warmroute.request import JsonObject


class OutlineFormat(Format):
    """Its ids are never sent. They only share prefixes as the real prompts do, which is all routing needs."""

    is_exact = False

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder

    def encode(self, chat: Chat, options: EncodeOptions) -> Encoded:
        memo = options.memo
        segments = [memo.get("json", head, to_json) for head in (chat.arguments, chat.tools) if head]
        for message in chat.messages:
            segments += memo.get("outline", message, _outline)
        return self._encoder.encode_segments(segments, writes_json=False)


def _outline(message: JsonObject) -> list[str]:
    texts = [f"\n{message['role']}\n", message.get("reasoning", ""), message["content"]]
    for call in message.get("tool_calls", ()):
        texts.append(call["function"]["name"] + arguments_text(call["function"]["arguments"]))
    return list(filter(None, texts))

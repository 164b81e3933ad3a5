"""An upstream's event stream, through to the encoders of each dialect."""

import asyncio
import contextlib

from tests.support.upstream import HELLO, USAGE, chunk, stream
from warmroute.api.anthropic import messages
from warmroute.api.dialect import ReplyContext
from warmroute.api.openai import chat
from warmroute.errors import RequestError
from warmroute.fleet.client.failures import WorkerError
from warmroute.fleet.engines.openai.engine import OpenAiEngine, Sender
from warmroute.fleet.upstream_reader import UpstreamReader
from warmroute.reply import Usage

WORDS = [b'"index":', b'"delta":', b'"tool_calls":', b'"usage":', b'"error":', b'"finish_reason":"stop"']
_LOOP = asyncio.new_event_loop()
_ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
_ASKED["tools"] = [{"name": "read", "function": {"name": "read"}}]  # for either dialect
_SENT = OpenAiEngine("theirs").write(chat.parse(_ASKED).request, Sender("default", None))
_CONTEXT = ReplyContext(request_id="r", model="m", worker_model="theirs", created_s=1, prompt_tokens=1)


def seeds():
    calls = [
        {"id": "c1", "function": {"name": "read", "arguments": '{"n"'}},
        {"function": {"arguments": ": 1}"}},
    ]
    called = stream(
        *(chunk({"tool_calls": [call]}) for call in calls), chunk({}, "tool_calls"), {"usage": USAGE}
    )
    failed = stream(
        chunk({"reasoning_content": "Hm"}), {"error": {"code": 400, "n_ctx": 5, "n_prompt_tokens": 9}}
    )
    return [body.encode() for _, _, body in (HELLO, called, failed)]


def check(data):
    for parse in (chat.parse, messages.parse):
        for is_streamed in (False, True):
            with contextlib.suppress(WorkerError, RequestError):
                _LOOP.run_until_complete(
                    _relay(data, parse(_ASKED | {"stream": is_streamed}).encoder(_CONTEXT))
                )


async def _relay(data, encoder):
    reader = UpstreamReader(_SENT, lambda events: [encoder.feed(*each) for each in events])
    encoder.start()
    reader.on_body(200, data)
    reader.on_end(200)
    if error := await reader.outcome:
        raise error
    encoder.finish(Usage(1, 2))

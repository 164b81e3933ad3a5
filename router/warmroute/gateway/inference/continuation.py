"""Going on with a broken stream on another worker.

The new prompt is the old one followed by the text that the client has received. Text that the dead worker
held back, such as half a tool call or the start of a stop string, is simply generated again. Asking for
token ids instead would make every reply echo its whole prompt.
"""

from warmroute.errors import Fault, RequestError
from warmroute.fleet.reply_reader import Events
from warmroute.gateway.inference.rendered import RenderedRequest
from warmroute.request import Conversation, JsonObject, Request


class Received:
    """The text of choice 0 that has gone to the client."""

    def __init__(self) -> None:
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.has_tool_call = False
        self._must_go_on_reasoning = False
        self._is_reasoning_over = False

    def add(self, events: Events) -> None:
        for _, chunk in events:
            choice = chunk.choices[0]
            delta = choice.delta
            if delta is None:
                self.content.append(choice.text or "")
                continue
            if reasoning := delta.reasoning or delta.reasoning_content:
                if self._is_reasoning_over:
                    raise _wrong_channel()
                self._must_go_on_reasoning = False
                self.reasoning.append(reasoning)
            if delta.content:
                self.content.append(delta.content)
            if delta.tool_calls:
                self.has_tool_call = True
            if self._must_go_on_reasoning and (delta.content or delta.tool_calls):
                raise _wrong_channel()

    def as_message(self) -> JsonObject | None:
        """None if it calls a tool, since calls are not kept."""
        if self.has_tool_call:
            return None
        return {"role": "assistant", "content": "".join(self.content), "reasoning": "".join(self.reasoning)}

    def expect_same_channel(self) -> None:
        """The next worker must go on reasoning if the last one was, and answering if it was answering.

        Not every reasoning parser gets that right for a prompt that ends in mid-reply.
        """
        self._is_reasoning_over = bool(self.content)
        self._must_go_on_reasoning = bool(self.reasoning) and not self.content


def obstacle(prepared: RenderedRequest, received: Received) -> str | None:
    """Why the stream cannot be continued, if the request or its reply so far rule that out."""
    request, options = prepared.request, prepared.request.options
    if request.choice_count > 1 or len(prepared.prompts) > 1:
        return "it has several choices"
    if request.route.passes_ids:
        return "it has token ids"
    if prepared.conversation and prepared.conversation.chat_template:
        return "it brought its own template"
    if received.has_tool_call:
        return "a tool call had begun"
    if _has_grammar(request):
        return "its output follows a grammar"
    if options.get("logprobs") is not None and options["logprobs"] is not False:
        return "it has logprobs"
    if options.get("presence_penalty") or options.get("frequency_penalty"):
        return "its penalties would forget the text so far"  # they count only a worker's own output
    if name := prepared.pool.fleet.engine.stateful_option(options):
        return f"it has {name}"
    if _ends_inside_a_stop("".join(received.content or received.reasoning), options.get("stop") or []):
        return "it may have broken inside a stop string"
    return None


def _has_grammar(request: Request) -> bool:
    response_format = request.options.get("response_format")
    if isinstance(request.input, Conversation):
        response_format = request.input.response_format
        is_strict = any(tool.get("function", {}).get("strict") for tool in request.input.tools or ())
        if is_strict or request.input.tool_choice not in (None, "auto", "none"):
            return True
    return isinstance(response_format, dict) and response_format.get("type") != "text"


def _ends_inside_a_stop(text: str, stops: str | list[str]) -> bool:
    """A worker looks for stop strings in its own output only, so it would miss one that spans the break."""
    for stop in [stops] if isinstance(stops, str) else stops:
        tail = text[-len(stop) :]
        if any(stop.startswith(tail[start:]) for start in range(len(tail))):
            return True
    return False


def _wrong_channel() -> RequestError:
    return RequestError(
        "The worker failed, and the next one could not tell the reply's reasoning from its answer.",
        Fault.WORKER_FAILED,
    )

"""Mocks of hosted providers. Each refuses and answers as its source says that the real one does.

No real provider was called. All play one model, which calls `weather` for two cities and then answers.
"""

import json
import re

from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import MistralRequestValidatorV5, ValidationMode
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from tests.support.upstream import chunk, stream

CITIES = ("Paris", "Oslo")
ANSWER = "It is mild."
PROMPT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 100, 64, 30
_OPENAI_FIELDS = set(CompletionCreateParamsStreaming.__annotations__)


class RefusalError(Exception):
    """Its arguments are the status and the body."""


def replies(body):
    return [message for message in body["messages"] if message["role"] == "assistant"]


def past_calls(body):
    return [call for message in replies(body) for call in message.get("tool_calls", ())]


class Provider:
    """Called with a request's body, it returns what an `Endpoint` sends."""

    reasoning_field = None

    def __call__(self, body):
        try:
            self.check_pairs(body)
            self.check(body)
        except RefusalError as refusal:
            return refusal.args[0], {"content-type": "application/json"}, json.dumps(refusal.args[1])
        step = len(past_calls(body))
        deltas, reason = self.deltas(body, step), "tool_calls" if step < len(CITIES) else "stop"
        return self.streamed(deltas, reason) if body.get("stream") else self.whole(deltas, reason)

    def refuse(self, message, param=None, code=None):
        error = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
        raise RefusalError(400, {"error": error})

    def check(self, body):
        pass

    def check_pairs(self, body):
        open_ids = set()
        for message in [*body["messages"], {"role": "end"}]:
            if message["role"] == "tool":
                if message["tool_call_id"] not in open_ids:
                    self.refuse("A message with role 'tool' must answer a preceding 'tool_calls'.")
                open_ids.remove(message["tool_call_id"])
            elif open_ids:
                self.refuse("An assistant message with 'tool_calls' must be followed by tool messages.")
            else:
                open_ids = {call["id"] for call in message.get("tool_calls", ())}
        for call in past_calls(body):
            try:
                json.loads(call["function"]["arguments"])
            except ValueError:
                self.refuse("The arguments of a call are not JSON.")

    def call(self, body, step):
        name = body["tools"][0]["function"]["name"]
        function = {"name": name, "arguments": json.dumps({"city": CITIES[step]})}
        return {"index": 0, "id": f"call_{'x' * 23}{step}", "type": "function", "function": function}

    def deltas(self, body, step):
        thought = [{self.reasoning_field: f"Step {step}."}] if self.reasoning_field else []
        if step < len(CITIES) and "tools" in body:
            return [*thought, {"tool_calls": [self.call(body, step)]}]
        return [*thought, {"content": ANSWER}]

    def usage(self):
        counts = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
        return counts | {"total_tokens": PROMPT_TOKENS + OUTPUT_TOKENS} | self.cached()

    def cached(self):
        return {"prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}}

    def events(self, deltas, reason):
        usage = chunk({}) | {"choices": [], "usage": self.usage()}
        return [chunk({"role": "assistant"}), *map(chunk, deltas), chunk({}, reason), usage]

    def streamed(self, deltas, reason):
        return stream(*self.events(deltas, reason), "[DONE]")

    def whole(self, deltas, reason):
        message = {"role": "assistant", "content": None}
        for delta in deltas:
            for name, value in delta.items():
                message[name] = message[name] + value if message.get(name) else value
        reply = chunk({}) | {"object": "chat.completion", "usage": self.usage()}
        reply["choices"] = [{"index": 0, "message": message, "finish_reason": reason}]
        return 200, {"content-type": "application/json"}, json.dumps(reply)


class OpenAi(Provider):
    """A reasoning model. Its fields are from the `openai` SDK, and its wording from users' reports."""

    def check(self, body):
        for name in body.keys() - _OPENAI_FIELDS:
            self.refuse(f"Unknown parameter: '{name}'.", name, "unknown_parameter")
        if "max_tokens" in body:
            wording = "Unsupported parameter: 'max_tokens' is not supported with this model."
            self.refuse(f"{wording} Use 'max_completion_tokens' instead.", "max_tokens")
        cap = body.get("max_completion_tokens", 16)
        if cap > 16384:
            wording = f"max_tokens is too large: {cap}. This model supports at most 16384 completion tokens,"
            self.refuse(f"{wording} whereas you provided {cap}.", "max_tokens")
        if cap < 16:
            wording = "Could not finish the message because max_tokens or model output limit was reached."
            self.refuse(f"{wording} Please try again with higher max_tokens.")
        if body.get("temperature", 1) != 1:
            wording = (
                f"Unsupported value: 'temperature' does not support {body['temperature']} with this model."
            )
            self.refuse(f"{wording} Only the default (1) value is supported.", "temperature")
        if "parallel_tool_calls" in body and "tools" not in body:
            self.refuse("'parallel_tool_calls' is only allowed when 'tools' are specified.")
        for tool in body.get("tools", ()):
            if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool["function"]["name"]):
                self.refuse("Invalid 'tools[0].function.name': string too long.", "tools[0].function.name")
        for message in body["messages"]:
            if message["role"] == "tool" and "image_url" in json.dumps(message["content"]):
                self.refuse("Image URLs are only allowed for messages with role 'user'.", "messages")
        self.check_effort(body)

    def check_effort(self, body):
        if "tools" in body and body.get("reasoning_effort") != "none":
            self.refuse(
                "Function tools with reasoning_effort are not supported in /v1/chat/completions. "
                "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
                "reasoning_effort",
            )


class Azure(OpenAi):
    """An older model. The filter's events are from Azure's REST specification, and the rest from reports."""

    def check(self, body):
        if unknown := body.keys() - (_OPENAI_FIELDS - {"prompt_cache_key"}):
            self.refuse(f"Unrecognized request arguments supplied: {', '.join(sorted(unknown))}")
        if any(len(call["id"]) > 40 for call in past_calls(body)):
            self.refuse(
                "String too long. Expected a string with maximum length 40.", "messages[1].tool_calls[0].id"
            )
        super().check(body)

    def check_effort(self, body):
        if (effort := body.get("reasoning_effort", "low")) not in ("low", "medium", "high"):
            wording = f"Unsupported value: 'reasoning_effort' does not support '{effort}' with this model."
            self.refuse(f"{wording} Supported values are: 'low', 'medium', and 'high'.", "reasoning_effort")

    def events(self, deltas, reason):
        opening = {
            "id": "",
            "object": "",
            "created": 0,
            "model": "",
            "choices": [],
            "prompt_filter_results": [],
        }
        return [opening, *super().events(deltas, reason)]


class Gemini(Provider):
    """From Google's pages on OpenAI compatibility and thought signatures, as its users quote them."""

    def refuse(self, message):
        raise RefusalError(400, [{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}])

    def check(self, body):
        for name in body.keys() - (_OPENAI_FIELDS - {"prompt_cache_key", "frequency_penalty"}):
            self.refuse(f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
        for step, call in enumerate(past_calls(body)):
            signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
            if signature not in (f"signed/{step}==", "skip_thought_signature_validator"):
                self.refuse("Function call is missing a thought_signature in functionCall parts.")

    def call(self, body, step):
        signature = {"extra_content": {"google": {"thought_signature": f"signed/{step}=="}}}
        function = super().call(body, step)["function"]
        return {"id": f"function-call-{step}", "type": "function", "function": function} | signature

    def usage(self):
        return super().usage() | {"completion_tokens": 5}

    def events(self, deltas, reason):
        return [chunk(deltas[0] | {"role": "assistant"}, "stop", usage=self.usage())]


class DeepSeek(Provider):
    """From DeepSeek's API reference and its guide to thinking mode, as its users quote them."""

    reasoning_field = "reasoning_content"

    def check(self, body):
        if body.get("max_tokens", 1) > 8192:
            self.refuse("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]")
        if any("reasoning_content" not in reply for reply in replies(body) if "tool_calls" in reply):
            self.refuse("The `reasoning_content` in the thinking mode must be passed back to the API.")

    def cached(self):
        return {"prompt_cache_hit_tokens": CACHED_TOKENS}


class Kimi(Provider):
    """From users' reports."""

    reasoning_field = "reasoning_content"

    def check(self, body):
        if body.get("temperature", 1) != 1:
            self.refuse("invalid temperature: only 1 is allowed for this model")
        if any(not reply.get("reasoning_content") for reply in replies(body) if "tool_calls" in reply):
            self.refuse("thinking is enabled but reasoning_content is missing in assistant tool call message")

    def call(self, body, step):
        return super().call(body, step) | {"id": f"functions.weather:{step}"}

    def cached(self):
        return {"cached_tokens": CACHED_TOKENS}

    def events(self, deltas, reason):
        *events, last, _ = super().events(deltas, reason)
        last["choices"][0]["usage"] = self.usage()
        return [*events, last]


class Mistral(Provider):
    """Its fields are from the `mistralai` SDK, and `mistral-common` itself checks the history."""

    _FIELDS = frozenset(
        {"model", "messages", "temperature", "top_p", "top_k", "max_tokens", "stream", "stop", "tools"}
        | {"tool_choice", "parallel_tool_calls", "reasoning_effort", "prompt_cache_key", "response_format"}
    )
    _MESSAGE_FIELDS = frozenset({"role", "content", "tool_calls", "tool_call_id", "name", "prefix"})

    def check(self, body):
        places = [["body", name] for name in body.keys() - self._FIELDS]
        for index, message in enumerate(body["messages"]):
            at = ["body", "messages", index, message["role"]]
            places += [[*at, name] for name in message.keys() - self._MESSAGE_FIELDS]
            calls = message.get("tool_calls", ())
            places += [[*at, "tool_calls", 0, "extra_content"] for call in calls if "extra_content" in call]
        if places:
            problems = [
                {"type": "extra_forbidden", "loc": at, "msg": "Extra inputs are not permitted"}
                for at in places
            ]
            raise RefusalError(422, {"object": "error", "message": {"detail": problems}, "param": None})
        try:
            request = ChatCompletionRequest.from_openai(body["messages"], model=body["model"])
            MistralRequestValidatorV5(ValidationMode.serving).validate_request(request)
        except MistralCommonException as error:
            raise RefusalError(400, {"object": "error", "message": str(error), "code": "3280"}) from None

    def call(self, body, step):
        return super().call(body, step) | {"id": f"Ab3dEf7h{step}"}

    def deltas(self, body, step):
        thought = {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": f"Step {step}."}]}]}
        [last] = super().deltas(body, step)
        return [thought, {"content": [{"type": "text", "text": ANSWER}]} if "content" in last else last]


class Xai(Provider):
    """From users' reports."""

    reasoning_field = "reasoning_content"

    def refuse(self, message):
        raise RefusalError(400, {"code": "Client specified an invalid argument", "error": message})

    def check(self, body):
        for name in body.keys() & {"stop", "presence_penalty", "frequency_penalty"}:
            self.refuse(f"Argument not supported on this model: {name}")
        if "reasoning_effort" in body:
            self.refuse("Model grok does not support parameter reasoningEffort.")

    def usage(self):
        hidden = {"reasoning_tokens": OUTPUT_TOKENS - 5}
        return super().usage() | {"completion_tokens": 5, "completion_tokens_details": hidden}


class OpenRouter(Provider):
    """With one of Anthropic's models. From the `openrouter` SDK's types and OpenRouter's page on errors."""

    def refuse(self, message):
        raw = json.dumps({"type": "error", "error": {"type": "invalid_request_error", "message": message}})
        error = {"code": 400, "message": "Provider returned error", "metadata": {"raw": raw}}
        raise RefusalError(400, {"error": error})

    def check(self, body):
        if (cap := body.get("max_tokens", 1)) > 8192:
            self.refuse(f"max_tokens: {cap} > 8192, which is the maximum for claude-3-5-haiku-20241022")
        if not all(re.fullmatch(r"[a-zA-Z0-9_-]+", call["id"]) for call in past_calls(body)):
            self.refuse("messages.1.content.0.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")

    @staticmethod
    def details(step):
        return [{"type": "reasoning.text", "index": 0, "text": f"Step {step}.", "signature": f"sig{step}"}]

    def deltas(self, body, step):
        pieces = [{"text": "Step "}, {"text": f"{step}."}, {"signature": f"sig{step}"}]
        fragments = [{"type": "reasoning.text", "index": 0} | piece for piece in pieces]
        details = fragments if body.get("stream") else self.details(step)
        thoughts = [{"reasoning": each.get("text", ""), "reasoning_details": [each]} for each in details]
        return [*thoughts, *super().deltas(body, step)]


PROVIDERS = {
    kind.__name__.lower(): kind()
    for kind in (OpenAi, Azure, Gemini, DeepSeek, Kimi, Mistral, Xai, OpenRouter)
}

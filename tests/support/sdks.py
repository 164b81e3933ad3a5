"""The official SDKs before a router, checking all that they receive, and an agent written with each API."""

import json
import re
from typing import NamedTuple

import anthropic
import httpx2
import openai
from anthropic.types import Message, MessageTokensCount
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import CompactedResponse, InputTokenCountResponse, Response, ResponseItemList

from tests.support.cluster import Answer
from tests.support.strict import check_message_events, check_required_fields, check_response_events

_WHOLE_TYPES = {
    "POST /v1/messages": Message,
    "POST /v1/messages/count_tokens": MessageTokensCount,
    "POST /v1/chat/completions": ChatCompletion,
    "POST /v1/completions": Completion,
    "POST /v1/responses": Response,
    "POST /v1/responses/compact": CompactedResponse,
    "POST /v1/responses/input_tokens": InputTokenCountResponse,
    "GET /v1/responses/ID": Response,
    "GET /v1/responses/ID/input_items": ResponseItemList,
}

SYSTEM = "Be brief."
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": CITY, "strict": True}


def openai_client(router, **options):
    return _client(openai.OpenAI, router.url + "/v1", options)


def anthropic_client(router, **options):
    return _client(anthropic.Anthropic, router.url, options)


def _client(sdk, url, options):
    http = httpx2.Client(trust_env=False, event_hooks={"response": [_check]})
    return sdk(base_url=url, api_key="unused", http_client=http, timeout=240, **{"max_retries": 0, **options})


def _check(response):
    """The SDKs themselves accept almost anything, and fail later or never."""
    path = response.url.path
    whole_type = _WHOLE_TYPES.get(f"{response.request.method} {re.sub('resp_[0-9a-f]+', 'ID', path)}")
    if response.status_code != 200 or whole_type is None:
        return
    if "event-stream" not in response.headers["content-type"]:
        whole_type.model_validate_json(response.read(), strict=True)
        if whole_type is Response:
            check_required_fields(response.json())
        return
    events = Answer(200, None, response.read()).events()
    if path == "/v1/responses":
        check_response_events(events)
    elif "error" in events[-1]:
        return
    elif path == "/v1/messages":
        check_message_events(events)
    elif path == "/v1/completions":  # the SDK has no type for a chunk, whose finish reason is null
        for event in events:
            choices = [
                choice | {"finish_reason": choice["finish_reason"] or "stop"} for choice in event["choices"]
            ]
            Completion.model_validate_json(json.dumps(event | {"choices": choices}), strict=True)
    else:
        for event in events:
            ChatCompletionChunk.model_validate_json(json.dumps(event), strict=True)


class Turn(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of (id, name, arguments as text or as an object)
    is_cut: bool
    prompt_tokens: int
    cached_tokens: int

    def called(self):
        return [
            (name, json.loads(given) if isinstance(given, str) else given) for _, name, given in self.calls
        ]


class _Agent:
    """Resends its whole history, with each reply exactly as the SDK gave it."""

    def __init__(self, router, model, question, *, stream, **extra_body):
        self.client = self.connect(router)
        self.history = [{"role": "user", "content": question}]
        self.stream = stream
        self.common = {"model": model, "extra_body": extra_body}


class ChatAgent(_Agent):
    connect = staticmethod(openai_client)

    def turn(self, force=False, max_tokens=500):
        request = {
            "messages": [{"role": "system", "content": SYSTEM}, *self.history],
            "tools": [{"type": "function", "function": WEATHER}],
            "tool_choice": {"type": "function", "function": {"name": "weather"}} if force else "auto",
            "max_completion_tokens": max_tokens,
            **self.common,
        }
        if self.stream:
            state = ChatCompletionStreamState()  # as behind .stream(), which raises on a reply that was cut
            for chunk in self.client.chat.completions.create(
                **request, stream=True, stream_options={"include_usage": True}
            ):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**request)
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message.model_dump())
        return Turn(
            getattr(message, "reasoning", None) or "",
            message.content or "",
            [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()],
            reply.choices[0].finish_reason == "length",
            usage.prompt_tokens,
            usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens,
        )

    def answer(self, turn, text):
        self.history += [{"role": "tool", "tool_call_id": call[0], "content": text} for call in turn.calls]


class MessagesAgent(_Agent):
    connect = staticmethod(anthropic_client)
    counts_first = True

    def turn(self, force=False, max_tokens=500):
        tool = {("input_schema" if name == "parameters" else name): value for name, value in WEATHER.items()}
        request = {
            "system": SYSTEM,
            "messages": self.history,
            "tools": [tool],
            "tool_choice": {"type": "tool", "name": "weather"} if force else {"type": "auto"},
            **self.common,
        }
        counted = self.client.messages.count_tokens(**request).input_tokens if self.counts_first else None
        if self.stream:
            with self.client.messages.stream(**request, max_tokens=max_tokens) as events:
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**request, max_tokens=max_tokens)
        blocks, usage = reply.content, reply.usage
        prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        assert counted in (None, prompt_tokens)
        self.history.append({"role": "assistant", "content": blocks})
        return Turn(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"],
            reply.stop_reason == "max_tokens",
            prompt_tokens,
            usage.cache_read_input_tokens,
        )

    def answer(self, turn, text):
        results = [{"type": "tool_result", "tool_use_id": call[0], "content": text} for call in turn.calls]
        self.history.append({"role": "user", "content": results})


class ResponsesAgent(_Agent):
    connect = staticmethod(openai_client)

    def turn(self, force=False, max_tokens=500):
        request = {
            "instructions": SYSTEM,
            "input": self.history,
            "tools": [{"type": "function", **WEATHER}],
            "tool_choice": {"type": "function", "name": "weather"} if force else "auto",
            "max_output_tokens": max_tokens,
            "store": False,
            **self.common,
        }
        if self.stream:
            with self.client.responses.stream(**request) as events:
                reply = list(events)[-1].response
        else:
            reply = self.client.responses.create(**request)
        assert reply.error is None, reply.error.message
        self.history += reply.output
        return Turn(
            "".join(
                part.text for item in reply.output if item.type == "reasoning" for part in item.content or ()
            ),
            reply.output_text,
            [
                (item.call_id, item.name, item.arguments)
                for item in reply.output
                if item.type == "function_call"
            ],
            reply.status == "incomplete",
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
        )

    def answer(self, turn, text):
        self.history += [
            {"type": "function_call_output", "call_id": call[0], "output": text} for call in turn.calls
        ]


AGENTS = (ChatAgent, MessagesAgent, ResponsesAgent)

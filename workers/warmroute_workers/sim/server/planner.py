"""Decides a whole reply before the engine runs it: its tokens, where it stops, and why."""

import itertools
import json
from array import array
from collections.abc import Iterable

from msgspec import Struct

from warmroute_workers.sim.server.body import Body, VllmError, member
from warmroute_workers.sim.server.schema import example
from warmroute_workers.sim.server.script import Control, Reply, ToolCall
from warmroute_workers.sim.server.writer import Kind, Token, Writer

_MOST_LOGPROBS = 20
_DEFAULT_COMPLETION_TOKENS = 16


class Plan(Struct):
    prompt: "array[int]"
    tokens: list[Token]
    finish_reason: str
    stop_reason: int | str | None = None
    is_swallowed: bool = False
    has_wrong_kv: bool = False


class Planner(Struct, kw_only=True):
    writer: Writer
    control: Control
    context_tokens: int
    vocabulary_size: int
    parses_tools: bool

    def plan(self, body: Body, prompts: "list[array[int]]", *, chat: bool) -> list[Plan]:
        """One plan for each choice of each prompt."""
        limits = [self._token_limit(body, len(prompt), chat) for prompt in prompts]
        self._check_options(body, chat)
        forced = _forced_reply(body)
        plans = []
        for prompt, limit in zip(prompts, limits, strict=True):
            # A router's probes ask for one token, and must not use up what a test has scripted.
            reply = (self._scripted(prompt) if limit > 1 else None) or forced
            for choice in range(body.n or 1):
                tokens = self._tokens(body, prompt, reply, choice, chat, limit)
                plans.append(_stopped(body, prompt, list(itertools.islice(tokens, limit))))
                if reply and reply.swallowed and chat:
                    plans[-1].is_swallowed = bool(body.stream) or reply.swallowed == "always"
        return plans

    def check_length(self, prompt_tokens: int) -> None:
        if prompt_tokens > self.context_tokens:
            raise VllmError(
                f"This model's maximum context length is {self.context_tokens} tokens. However, your prompt "
                f"contains {prompt_tokens} input tokens. Please reduce the length of the input prompt.",
                param="input_tokens",
            )

    def _scripted(self, prompt: "array[int]") -> Reply | None:
        return self.control.take_reply(lambda: self.writer.text(prompt))

    def _tokens(
        self, body: Body, prompt: "array[int]", reply: Reply | None, choice: int, chat: bool, limit: int
    ) -> Iterable[Token]:
        if reply:
            return self.writer.recite(reply, prompt)
        least_tokens = limit if body.ignore_eos else body.min_tokens or 0
        return self.writer.improvise(
            prompt,
            choice=choice,
            chat=chat,
            thinking=chat and _asks_to_think(body),
            least_tokens=least_tokens,
        )

    def _token_limit(self, body: Body, prompt_tokens: int, chat: bool) -> int:
        self.check_length(prompt_tokens)
        room = self.context_tokens - prompt_tokens
        asked = body.max_completion_tokens if chat and body.max_completion_tokens else body.max_tokens
        if asked is None:
            asked = room if chat else min(_DEFAULT_COMPLETION_TOKENS, room)
        if asked > self.context_tokens:
            message = f"max_tokens={asked} cannot be greater than max_model_len={self.context_tokens}."
            raise VllmError(message, param="max_tokens")
        if (limit := min(asked, room)) < 1:
            raise VllmError(f"max_tokens must be at least 1, got {limit}.", param="max_tokens")
        return limit

    def _check_options(self, body: Body, chat: bool) -> None:
        if body.stream_options and not body.stream:
            raise VllmError("Stream options can only be defined when `stream=True`.", param="stream_options")
        if body.stream and body.prompt_logprobs:
            raise VllmError(
                "`prompt_logprobs` are not available when `stream=True`.", param="prompt_logprobs"
            )
        if len(salt := body.cache_salt or "") > 128 or set(salt) & set("@/\\\0"):
            message = "Parameter 'cache_salt' must be at most 128 characters and must not contain"
            raise VllmError(f"{message} '@', '/', '\\\\', or NUL.", param="cache_salt")
        if body.tools and body.tool_choice != "none" and not self.parses_tools:
            raise VllmError(
                '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
            )
        if (count := (body.top_logprobs if chat else body.logprobs) or 0) > _MOST_LOGPROBS:
            message = f"Requested sample logprobs of {count}, which is greater than max allowed: 20"
            raise VllmError(message, param="logprobs", in_engine=True)
        if unknown := [each for each in body.stop_token_ids or [] if each >= self.vocabulary_size]:
            message = f"token_id(s) {unknown} in stop_token_ids contain out-of-vocab token ids."
            raise VllmError(message, param="stop_token_ids", in_engine=True)


def _asks_to_think(body: Body) -> bool:
    arguments = body.chat_template_kwargs or {}
    asked = arguments.get("enable_thinking", arguments.get("thinking"))
    return body.reasoning_effort not in (None, "none") if asked is None else bool(asked)


def _forced_reply(body: Body) -> Reply | None:
    """What a grammar would leave the model to say."""
    if body.tool_choice == "required" or isinstance(body.tool_choice, dict):
        wanted = member(body.tool_choice, "function", "name")
        for tool in body.tools or []:
            name, parameters = member(tool, "function", "name"), member(tool, "function", "parameters")
            if name and wanted in (None, name):
                return Reply(tool_calls=[ToolCall(name, _example_json(parameters or {}))])
        raise VllmError("The tool specified in `tool_choice` does not match any of `tools`.", param="tools")
    if choices := member(body.structured_outputs, "choice"):
        return Reply(text=str(choices[0]))
    schema = member(body.response_format, "json_schema", "schema") or member(body.structured_outputs, "json")
    if schema or member(body.response_format, "type") in ("json_object", "json_schema"):
        return Reply(text=_example_json(schema or {}))
    return None


def _example_json(schema: object) -> str:
    try:
        return json.dumps(example(json.loads(schema) if isinstance(schema, str) else schema))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise VllmError(f"Grammar error: {error}", in_engine=True) from None


def _stopped(body: Body, prompt: "array[int]", tokens: list[Token]) -> Plan:
    """Ends the reply at its end token, its first stop id or its first stop string."""
    plan = Plan(prompt, tokens, "stop" if tokens[-1].kind is Kind.END else "length")
    stop_ids = set(body.stop_token_ids or [])
    for position, token in enumerate(tokens):
        if token.id in stop_ids and token.kind is not Kind.END:
            plan = Plan(prompt, [*tokens[:position], Token(token.id, Kind.END)], "stop", token.id)
            break
    plan = _at_stop_string(body, plan)
    called = any(token.kind is Kind.CALL for token in plan.tokens)
    if called and plan.finish_reason == "stop" and not isinstance(body.tool_choice, dict):
        plan.finish_reason = "tool_calls"
    return plan


def _at_stop_string(body: Body, plan: Plan) -> Plan:
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    text = "".join([token.text for token in plan.tokens]) if stops else ""
    found = [(text.find(stop) + len(stop), stop) for stop in stops if stop and stop in text]
    if not found:
        return plan
    end, stop = min(found)
    kept = end if body.include_stop_str_in_output else end - len(stop)
    tokens, start = [], 0
    for token in plan.tokens:
        if start >= end:
            break
        tokens.append(Token(token.id, token.kind, token.text[: max(kept - start, 0)]))
        start += len(token.text)
    return Plan(plan.prompt, tokens, "stop", stop)

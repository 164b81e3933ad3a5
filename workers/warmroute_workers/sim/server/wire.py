"""Planned replies in vLLM's JSON, streamed and whole."""

import secrets
import time
from collections.abc import Sequence

import msgspec

from warmroute.request import JsonObject
from warmroute_workers.sim.server.body import Body
from warmroute_workers.sim.server.planner import Plan
from warmroute_workers.sim.server.writer import Kind, Token, Writer

DONE = b"data: [DONE]\n\n"
FINGERPRINT = "warmroute-simulated"
_LOGPROB = -0.25
_WRONG_KV_LOGPROB = -2.5


def event(payload: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


class Wire:
    """One reply. Choices are numbered across all the prompts of a request."""

    def __init__(
        self, body: Body, plans: list[Plan], writer: Writer, *, chat: bool, model: str, request_id: str | None
    ) -> None:
        self._body, self._plans, self._writer, self._chat = body, plans, writer, chat
        self._call_counts = [0] * len(plans)
        self._sent_counts = [0] * len(plans)
        self._prompt_tokens = sum(len(plan.prompt) for plan in plans[:: body.n or 1])
        self._wants_logprobs = bool(body.logprobs) if chat else body.logprobs is not None
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{request_id or secrets.token_hex(8)}",
            "object": "chat.completion" + ".chunk" * bool(body.stream) if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def events(self, index: int, start: int, end: int) -> list[bytes]:
        """The events for one choice's tokens from `start` to `end`. An interval may hold the last back."""
        plan, body = self._plans[index], self._body
        events = self._chat_opening(index) if self._chat and start == 0 else []
        owes_abort = plan.finish_reason == "abort" and end > 0  # before the first token, vLLM says nothing
        while (position := self._sent_counts[index]) < end or owes_abort:
            stop = min(position + (body.stream_interval or 1) if position else 1, len(plan.tokens))
            if stop > end:
                break
            owes_abort = False
            self._sent_counts[index] = stop
            tokens, last = plan.tokens[position:stop], stop == len(plan.tokens)
            choice: JsonObject = {"index": index}
            if not self._chat:
                choice["text"] = (self._echo(plan) if position == 0 else "") + "".join(
                    [t.text for t in tokens]
                )
                choice["stop_reason"] = None
                choice["prompt_token_ids"] = self._prompt_ids(plan) if position == 0 else None
            elif (delta := self._deltas(index, tokens)) or last or body.return_token_ids:
                choice["delta"] = delta
            else:
                continue
            choice["logprobs"] = self._logprobs(plan, tokens)
            choice["finish_reason"] = plan.finish_reason if last else None
            if last:
                choice["stop_reason"] = plan.stop_reason
                if body.return_weight_versions:
                    choice["weight_versions"] = [{"version": "default", "start": 0, "end": stop}]
            choice["token_ids"] = [token.id for token in tokens] if body.return_token_ids else None
            events.append(event({**self._head, "choices": [choice], **self._running_usage(plan, stop)}))
        return events

    def ending(self, cached_tokens: int | None) -> bytes:
        if not (self._body.stream_options and self._body.stream_options.include_usage):
            return DONE
        usage = self._usage(cached_tokens)
        return event({**self._head, "choices": [], "usage": usage, "system_fingerprint": FINGERPRINT}) + DONE

    def whole(self, cached_tokens: int | None) -> JsonObject:
        choices = [self._whole_choice(index, plan) for index, plan in enumerate(self._plans)]
        reply = {**self._head, "choices": choices, "usage": self._usage(cached_tokens)}
        if self._chat:
            reply |= self._about_prompt(self._plans[0])
        return reply | {"system_fingerprint": FINGERPRINT}

    def _chat_opening(self, index: int) -> list[bytes]:
        plan = self._plans[index]
        deltas = [{"role": "assistant", "content": ""}]
        if echo := self._echo(plan):
            deltas.append({"content": echo})
        rest = {"prompt_token_ids": self._prompt_ids(plan), **self._running_usage(plan, 0)}
        choices = [
            {"index": index, "delta": each, "logprobs": None, "finish_reason": None} for each in deltas
        ]
        return [event({**self._head, "choices": [choice], **rest}) for choice in choices]

    def _deltas(self, index: int, tokens: Sequence[Token]) -> JsonObject:
        if self._plans[index].is_swallowed or not tokens:
            return {}
        merged = self._delta(index, tokens[0])
        for token in tokens[1:]:
            delta = self._delta(index, token)
            for call in delta.pop("tool_calls", ()):
                calls = merged.setdefault("tool_calls", [])
                if calls and calls[-1]["index"] == call["index"]:
                    function = calls[-1]["function"]
                    function["arguments"] = function.get("arguments", "") + call["function"]["arguments"]
                else:
                    calls.append(call)
            merged |= {name: (merged.get(name) or "") + text for name, text in delta.items() if text}
        return merged

    def _delta(self, index: int, token: Token) -> JsonObject:
        if token.kind is Kind.END:
            return {} if self._call_counts[index] else {"content": ""}
        if token.kind is Kind.CALL:
            call = {**_call_head(), "index": self._call_counts[index], "function": {"name": token.text}}
            self._call_counts[index] += 1
            return {"content": None, "tool_calls": [call]}
        if token.kind is Kind.ARGUMENTS and token.text:
            call = {"index": self._call_counts[index] - 1, "function": {"arguments": token.text}}
            return {"content": None, "tool_calls": [call]}
        hidden = token.kind is Kind.REASONING and not self._body.include_reasoning
        return {token.kind.value: token.text} if token.text and not hidden else {}

    def _whole_choice(self, index: int, plan: Plan) -> JsonObject:
        choice = {
            "index": index,
            "logprobs": self._logprobs(plan, plan.tokens),
            "finish_reason": plan.finish_reason,
            "stop_reason": plan.stop_reason,
            "token_ids": [token.id for token in plan.tokens] if self._body.return_token_ids else None,
        }
        if self._chat:
            return choice | {"message": self._message(plan)}
        text = self._echo(plan) + "".join([token.text for token in plan.tokens])
        return choice | {"text": text} | self._about_prompt(plan)

    def _message(self, plan: Plan) -> JsonObject:
        if plan.is_swallowed:
            return {"role": "assistant", "content": None, "refusal": None, "reasoning": None}
        calls: list[JsonObject] = []
        for token in plan.tokens:
            if token.kind is Kind.CALL:
                calls.append({**_call_head(), "function": {"name": token.text, "arguments": ""}})
            elif token.kind is Kind.ARGUMENTS:
                calls[-1]["function"]["arguments"] += token.text
        content = self._echo(plan) + _text(plan, Kind.CONTENT)
        reasoning = _text(plan, Kind.REASONING) if self._body.include_reasoning else ""
        message = {"role": "assistant", "content": content, "refusal": None, "reasoning": reasoning or None}
        return message | {"content": content or None, "tool_calls": calls} if calls else message

    def _echo(self, plan: Plan) -> str:
        if not self._body.echo:
            return ""
        if not self._chat:
            return self._writer.text(plan.prompt)
        last = (self._body.messages or [{}])[-1]
        continued = not self._body.add_generation_prompt and isinstance(last.get("content"), str)
        return last["content"] if continued else ""

    def _prompt_ids(self, plan: Plan) -> list[int] | None:
        return plan.prompt.tolist() if self._body.return_token_ids else None

    def _about_prompt(self, plan: Plan) -> JsonObject:
        scores = None
        if self._body.prompt_logprobs is not None:
            scores = [
                {str(each): {"logprob": _LOGPROB, "rank": 1, "decoded_token": self._writer.text([each])}}
                for each in plan.prompt[1:]
            ]
        return {"prompt_token_ids": self._prompt_ids(plan), "prompt_logprobs": scores and [None, *scores]}

    def _logprobs(self, plan: Plan, tokens: Sequence[Token]) -> JsonObject | None:
        if not self._wants_logprobs:
            return None
        texts = [token.text for token in tokens]
        logprob = _WRONG_KV_LOGPROB if plan.has_wrong_kv else _LOGPROB
        if self._chat:
            scores = [{"token": text, "logprob": logprob, "bytes": list(text.encode())} for text in texts]
            tops = self._body.top_logprobs or 0
            return {"content": [score | {"top_logprobs": [score] * tops} for score in scores]}
        offsets = [0]
        for text in texts[:-1]:
            offsets.append(offsets[-1] + len(text))
        return {
            "text_offset": offsets,
            "token_logprobs": [logprob] * len(texts),
            "tokens": texts,
            "top_logprobs": [{text: logprob} for text in texts],
        }

    def _running_usage(self, plan: Plan, output_tokens: int) -> JsonObject:
        options = self._body.stream_options
        if options and options.include_usage and options.continuous_usage_stats:
            return {"usage": _counts(len(plan.prompt), output_tokens)}
        return {}

    def _usage(self, cached_tokens: int | None) -> JsonObject:
        usage = _counts(self._prompt_tokens, sum(len(plan.tokens) for plan in self._plans))
        if cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        if thought := sum(token.kind is Kind.REASONING for plan in self._plans for token in plan.tokens):
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return usage


def _counts(prompt_tokens: int, output_tokens: int) -> JsonObject:
    total = prompt_tokens + output_tokens
    return {"prompt_tokens": prompt_tokens, "total_tokens": total, "completion_tokens": output_tokens}


def _call_head() -> JsonObject:
    return {"id": f"chatcmpl-tool-{secrets.token_hex(8)}", "type": "function"}


def _text(plan: Plan, kind: Kind) -> str:
    return "".join([token.text for token in plan.tokens if token.kind is kind])


class IdsWire(Wire):
    """A reply of the generate route, which has ids and no text."""

    def __init__(self, body: Body, plans: list[Plan], writer: Writer, *, model: str, request_id: str) -> None:
        super().__init__(body, plans, writer, chat=False, model=model, request_id=request_id)
        self._head, self._model = {"request_id": f"generate-tokens-{request_id}"}, model

    def events(self, index: int, start: int, end: int) -> list[bytes]:
        return [event({**self._head, "choices": [self._choice(index, start, end)], "usage": None})]

    def whole(self, cached_tokens: int | None) -> JsonObject:
        choices = [self._choice(index, 0, len(plan.tokens)) for index, plan in enumerate(self._plans)]
        reply = {**self._head, "model": self._model, "choices": choices, "usage": self._usage(cached_tokens)}
        return reply | self._about_prompt(self._plans[0])

    def _choice(self, index: int, start: int, end: int) -> JsonObject:
        plan = self._plans[index]
        ids, is_last = [token.id for token in plan.tokens[start:end]], end == len(plan.tokens)
        scores = [{"token_id": each, "logprob": _LOGPROB, "rank": 1, "top_logprobs": []} for each in ids]
        return {
            "index": index,
            "logprobs": {"content": scores} if self._wants_logprobs else None,
            "finish_reason": plan.finish_reason if is_last else None,
            "stop_reason": plan.stop_reason if is_last else None,
            "token_ids": ids,
        }

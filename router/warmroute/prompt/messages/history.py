"""Normalizes and repairs a conversation's messages, as the template's traits demand.

What happens to a message depends only on the messages before it. So the prompt's start does not change as a
conversation grows, and stays cached.
"""

import copy
from typing import Any

from msgspec import Raw

from warmroute.errors import RequestError
from warmroute.pacing import pace
from warmroute.prompt.messages import calls, content, places
from warmroute.prompt.messages.chat import Repairs, TemplateTraits
from warmroute.prompt.messages.content import Content
from warmroute.request import JsonObject

_INSTRUCTING_ROLES = ("system", "developer")
_NO_RESULT = "[This call has no result]"
_EARLIER_RESULT = "[Result of an earlier tool call]"


class History:
    """Builds the normalized messages: call `take` for the client's in order, then `finish`."""

    def __init__(self, traits: TemplateTraits, media: frozenset[str], repairs: Repairs) -> None:
        self.messages: list[JsonObject] = []
        self.has_media = False
        self.call_stubs: list[Raw] = []
        self._traits = traits
        self._media = media
        self._repairs = repairs
        self._calls: dict[str | None, JsonObject] = {}  # by the client's id
        self._last_calls: list[JsonObject] = []  # those of the last assistant message
        self._answered_ids: set[str] = set()  # the ids of `_last_calls` that have a result
        self._open_ids: set[str | None] = set()  # the client's ids for those that have none
        self._unanswered_count = 0
        self._has_user = False
        self._reply_is_due = False  # a user has spoken since the last reply without calls
        # True until the first message that is not a system or developer message.
        self._in_preamble = True
        self._moved_media: list[JsonObject] = []  # taken out of tool results, for a user turn after them
        self._held: list[Content] = []  # content that waits to be put before the next user or tool message
        self._additions: dict[int, list[Content]] = {}  # to append, by message; joined once, in `finish`

    def fork(self, repairs: Repairs) -> "History":
        """Returns a copy that can take other messages. Both share the earlier ones, which never change."""
        other = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, list | dict | set):
                setattr(other, name, value.copy())
        other._additions = {index: bodies.copy() for index, bodies in self._additions.items()}
        other._repairs = repairs
        repairs.kinds += self._repairs.kinds
        return other

    def take(self, messages: list[JsonObject], start: int, stop: int) -> None:
        for index in range(start, stop):
            pace()
            given = messages[index]
            role = given.get("role")
            body = given.get("content")
            if type(body) is not str or role in _INSTRUCTING_ROLES:
                body = self._content(body, role, index)
            message = self._with_kept_fields({"role": role, "content": body}, given)
            if self._moved_media and role != "tool":
                self._hold_moved_media()
            if role == "assistant":
                if not body and index + 1 < len(messages) and self._is_refused_reply(given):
                    self._repairs.note("empty_reply", index, "is an empty reply, which the template refuses")
                    continue
                self._add_assistant(message, given, index)
            elif role == "tool":
                self._add_result(message, given, index)
            elif role == "user":
                self._add_user(message)
            elif role in _INSTRUCTING_ROLES:
                self._add_instruction(message, given)
            else:
                raise RequestError(f"messages[{index}] has the unknown role {role!r}.", param="messages")
            if "name" in given and isinstance(given["name"], str):
                message["name"] = given["name"]
            if "task" in given and isinstance(given["task"], str):
                message["task"] = given["task"]

    def finish(self) -> None:
        traits, messages = self._traits, self.messages
        if traits.pairs_strictly:
            self._answer_open_calls("user")
        self._hold_moved_media()
        self._release_held()
        for index, additions in self._additions.items():
            body = content.joined([messages[index]["content"], *additions])
            messages[index] = messages[index] | {"content": body}
        is_alone = self._in_preamble and len(messages) == 1
        if messages and not self._has_user and (traits.needs_user or (traits.needs_turn and is_alone)):
            turns = (at for at, message in enumerate(messages) if message["role"] not in _INSTRUCTING_ROLES)
            messages.insert(next(turns, len(messages)), {"role": "user", "content": traits.filler})
        if not traits.parallel_calls:
            messages = calls.one_call_a_turn(messages)
        self.messages = places.with_joined_texts(messages, traits)

    def _with_kept_fields(self, made: JsonObject, given: Any) -> JsonObject:
        for name in self._traits.kept_fields:
            if isinstance(given, dict) and given.get(name):
                made[name] = given[name]
        return made

    def _is_refused_reply(self, given: JsonObject) -> bool:
        has_reasoning = given.get("reasoning_content") or given.get("reasoning")
        is_taken = self._traits.reasoning_alone if has_reasoning else self._traits.empty_replies
        return not is_taken and not given.get("tool_calls")

    def _content(self, body: Any, role: Any, index: int) -> Content:
        given: list[Any] = [body] if isinstance(body, str) else body or []
        parts: list[JsonObject] = []
        for part in given:
            pace()
            text = content.text_of_part(part)
            if text is None:
                medium = self._medium(part, index)
                must_move = role == "tool" and medium["type"] != "text" and not self._traits.media_in_results
                (self._moved_media if must_move else parts).append(medium)
            elif text := content.without_billing_header(text) if role in _INSTRUCTING_ROLES else text:
                parts.append(self._with_kept_fields(content.text_part(text), part))
        traits = self._traits
        return content.simplest(
            parts, join=traits.content == "string" or (role == "tool" and not traits.verbatim)
        )

    def _medium(self, part: JsonObject, index: int) -> JsonObject:
        medium = content.medium_of(part)
        if medium not in self._media:
            self._repairs.note(
                "unsupported_media", index, f"holds {medium} content, which this model cannot read"
            )
            return content.text_part(f"[{medium} omitted: this model cannot read it]")
        self.has_media = True
        # Other fields are dropped: vLLM would show them to the template, and for a `uuid` it would use a
        # medium that any client has put in its cache.
        kept = {key: value for key, value in part.items() if medium in key or key == "detail"}
        if not any(content.holds_data(value) for key, value in kept.items() if key != "detail"):
            raise RequestError(
                f"messages[{index}] holds {medium} content without its data or URL. A `uuid` cannot stand "
                "for them, since all clients share a worker's cache of media.",
                param=f"messages[{index}]",
            )
        return {"type": part.get("type") or f"{medium}_url"} | kept

    def _hold_moved_media(self) -> None:
        if self._moved_media:
            self._held.append(self._moved_media)
            self._moved_media = []

    def _add_user(self, message: JsonObject) -> None:
        self._answer_open_calls("user")
        if self.messages and self.messages[-1]["role"] in self._traits.no_user_after:
            for body in (*self._held, message["content"]):
                self._append_to_last(body)
            self._held = []
        else:
            self._add_turn(message)

    def _add_turn(self, message: JsonObject) -> None:
        if self._held:
            message["content"] = content.joined([*self._held, message["content"]])
            self._held = []
        if message["role"] == "user":
            self._has_user = self._reply_is_due = True
        self._in_preamble = False
        self.messages.append(message)

    def _add_assistant(self, message: JsonObject, given: JsonObject, index: int) -> None:
        self._answer_open_calls("assistant")
        self._release_held()
        given_calls = given.get("tool_calls") or ()
        self._last_calls = [self._call(call, index) for call in given_calls]
        self._answered_ids, self._open_ids = set(), {call.get("id") for call in given_calls}
        self._unanswered_count = len(given_calls)
        if given_calls:
            message["tool_calls"] = self._last_calls
        first = message  # of the messages that this one becomes
        if given_calls and message["content"] and self._traits.text_before_calls:
            first, message["content"] = {"role": "assistant", "content": message["content"]}, ""
        reasoning = given.get("reasoning_content") or given.get("reasoning", given.get("reasoning_content"))
        if isinstance(reasoning, str):
            first["reasoning"] = first["reasoning_content"] = first["thinking"] = reasoning
            if given_calls and message["content"] and not self._traits.text_beside_reasoned_calls:
                del message["thinking"]
        if first is not message:
            self._place_reply(first)
        self._place_reply(message)
        self._reply_is_due &= bool(given_calls)
        self._in_preamble = False

    def _place_reply(self, message: JsonObject) -> None:
        """Appends an assistant message, merged or after a filler message if the template needs that."""
        traits = self._traits
        has_calls = traits.shows_results and "tool_calls" in message
        last = self.messages[-1] if self.messages else {"role": None}
        follows_reply = last["role"] == "assistant" and not (traits.shows_results and "tool_calls" in last)
        if follows_reply and (traits.joins_calls if has_calls else traits.joins_replies):
            self._append_to_last(message["content"])
            self.messages[-1] = last | message | {"content": last["content"]}
            self._reply_is_due |= has_calls  # that reply is now a call, so one is due again
            return
        if (
            (traits.user_first and not self._has_user)
            or (traits.separates_calls and last["role"] == "assistant" and (has_calls or not follows_reply))
            or (traits.alternates_past_calls and not has_calls and not self._reply_is_due)
        ):
            self._add_turn({"role": "user", "content": traits.filler})
        self.messages.append(message)

    def _answer_open_calls(self, next_role: str) -> None:
        """Adds a placeholder result for each open call, if the template needs one before `next_role`."""
        if self._unanswered_count <= 0 or next_role not in self._traits.results_before:
            return
        if self.messages[-1]["role"] not in ("assistant", "tool"):  # too late: a result cannot stand here
            return
        unanswered = [call for call in self._last_calls if call["id"] not in self._answered_ids]
        for call in unanswered[-self._unanswered_count :]:
            name = {"name": call["function"]["name"]} if self._traits.named_results else {}
            self.messages.append({"role": "tool", "content": _NO_RESULT, "tool_call_id": call["id"], **name})
            if self._traits.pairs_strictly:
                self._repairs.note("missing_result", len(self.messages), "lacks the result of a call")
        self._unanswered_count = 0

    def _call(self, given: JsonObject, index: int) -> JsonObject:
        pace()
        traits = self._traits
        function = given.get("function", given)
        sent = function.get("arguments")
        arguments: Any = calls.parse_arguments(sent)
        if arguments is None:
            self._repairs.note("broken_arguments", index, "has a call whose arguments are not a JSON object")
            sent = calls.arguments_text(sent)
            arguments = {"invalid_arguments": sent}
            if not traits.verbatim:
                sent = arguments
        if traits.verbatim:
            arguments = sent
        elif traits.arguments == "string":
            arguments = calls.arguments_text(sent) if arguments else "{}"
        call_id, name = given.get("id") or "", function["name"]
        if traits.short_call_ids:
            call_id = calls.short_call_id(call_id)
        elif traits.kimi_call_ids:
            call_id = calls.kimi_call_id(call_id, name, len(self.call_stubs))
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._calls[given.get("id")] = self._with_kept_fields(call, given)
        self.call_stubs.append(calls.call_stub(call))
        return call

    def _add_result(self, message: JsonObject, given: JsonObject, index: int) -> None:
        call_id = given.get("tool_call_id")
        goes_by_position = self._unanswered_count > 0 and (call_id is None or self._traits.verbatim)
        is_open = self._unanswered_count > 0 and call_id in self._open_ids
        is_known = is_open if self._traits.pairs_strictly else call_id in self._calls
        if not goes_by_position and (call_id is None or not is_known):
            self._repairs.note(
                "orphaned_result", index, "is the result of a call that is not in the conversation"
            )
            self._fold(content.joined([_EARLIER_RESULT, message["content"]]))
            return
        traits = self._traits
        if not traits.shows_results:
            raise RequestError(
                "This model's chat template has no tool calls or results, so it cannot show the tool result "
                f"in messages[{index}].",
                param=f"messages[{index}]",
            )
        if (last := self.messages[-1])["role"] in traits.no_result_after and "tool_calls" not in last:
            self._fold(content.joined([_EARLIER_RESULT, message["content"]]))
            return
        call = self._last_calls[-self._unanswered_count] if goes_by_position else self._calls[call_id]
        self._unanswered_count -= 1
        self._answered_ids.add(call["id"])
        self._open_ids.discard(call_id)
        if call_id is not None or traits.short_call_ids or traits.kimi_call_ids:
            message["tool_call_id"] = call_id if traits.verbatim else call["id"]
        if traits.named_results:
            message["name"] = call["function"]["name"]
        if traits.verbatim and "tool" in given:
            message["tool"] = given["tool"]
        self._add_turn(message)

    def _add_instruction(self, message: JsonObject, given: JsonObject) -> None:
        """Adds a system or developer message, merged into a neighbour if it cannot stand here."""
        traits = self._traits
        is_renamed = message["role"] == "developer" and not traits.has_developer_role
        if is_renamed:
            message["role"] = "system"
        if given.get("tools") and (traits.verbatim or message["role"] == "developer"):
            message["tools"] = given["tools"]
            self._release_held()
        elif not message["content"] and content.BILLING_HEADER in str(given.get("content")):
            return
        elif self._in_preamble and traits.system_in_user:
            self._held.append(message["content"])
            return
        elif (
            self._in_preamble and self.messages and (is_renamed or message["role"] not in traits.inline_roles)
        ):
            if "tools" not in self.messages[-1]:
                self._append_to_last(message["content"])
                return
        elif (not self._in_preamble and message["role"] not in traits.inline_roles) or (
            traits.results_follow_calls and self._unanswered_count > 0
        ):
            self._fold(message["content"])
            return
        self._release_held()
        self.messages.append(message)

    def _fold(self, body: Content) -> None:
        """Appends content to the last user or tool message, or else holds it for the next one.

        A new user message would make some templates drop earlier reasoning, and so lose the cached prefix.
        """
        if not self._held and self.messages and self.messages[-1]["role"] in ("user", "tool"):
            self._append_to_last(body)
        elif body:
            self._held.append(body)
        self._in_preamble = False

    def _append_to_last(self, body: Content) -> None:
        self._additions.setdefault(len(self.messages) - 1, []).append(body)

    def _release_held(self) -> None:
        """Puts held content into a user message of its own, when there is no other to take it."""
        if self._held:
            self._add_user({"role": "user", "content": ""})

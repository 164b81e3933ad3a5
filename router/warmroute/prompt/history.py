"""Normalizes and repairs a conversation's messages.

What happens to a message depends only on what comes before it, so that the prefix stays put as a
conversation grows.
"""

from typing import Any

from warmroute.errors import RequestError
from warmroute.prompt import calls, content
from warmroute.prompt.chat import Repairs, Traits
from warmroute.prompt.content import Content
from warmroute.request import JsonObject

_INSTRUCTING_ROLES = ("system", "developer")


class History:
    """Takes the client's messages in order and builds new ones; the client's are never changed."""

    def __init__(self, traits: Traits, media: frozenset[str], repairs: Repairs) -> None:
        self.messages: list[JsonObject] = []
        self.has_media = False
        self._traits = traits
        self._media = media
        self._repairs = repairs
        self._call_ids: set[str | None] = set()
        self._unanswered_count = 0
        self._in_preamble = True
        self._moved_media: list[JsonObject] = []  # taken out of tool results, for a user turn after them
        self._held: list[Content] = []  # folded text that waits for a user or tool turn to join
        self._additions: dict[int, list[Content]] = {}  # by message; joined at the end, in linear time

    def extend(self, messages: list[JsonObject]) -> None:
        for index, given in enumerate(messages):
            role = given.get("role")
            body = given.get("content")
            if type(body) is not str or role in _INSTRUCTING_ROLES:
                body = self._content(body, role, index)
            message = {"role": role, "content": body}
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
        self._hold_moved_media()
        self._release_held()
        for index, additions in self._additions.items():
            self.messages[index]["content"] = content.joined([self.messages[index]["content"], *additions])
        if not self._traits.parallel_calls:
            self.messages = calls.one_call_a_turn(self.messages)

    def _is_refused_reply(self, given: JsonObject) -> bool:
        has_reasoning = given.get("reasoning_content") or given.get("reasoning")
        is_taken = self._traits.reasoning_alone if has_reasoning else self._traits.empty_replies
        return not is_taken and not given.get("tool_calls")

    def _content(self, body: Any, role: Any, index: int) -> Content:
        given: list[Any] = [body] if isinstance(body, str) else body or []
        parts: list[JsonObject] = []
        for part in given:
            text = content.text_of_part(part)
            if text is None:
                medium = self._medium(part, index)
                must_move = role == "tool" and medium["type"] != "text" and not self._traits.media_in_results
                (self._moved_media if must_move else parts).append(medium)
            elif text := content.without_billing_header(text) if role in _INSTRUCTING_ROLES else text:
                parts.append(content.text_part(text))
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
        # vLLM shows any other field to the template.
        kept = {key: value for key, value in part.items() if medium in key or key in ("uuid", "detail")}
        return {"type": part.get("type") or f"{medium}_url"} | kept

    def _hold_moved_media(self) -> None:
        if self._moved_media:
            self._held.append(self._moved_media)
            self._moved_media = []

    def _add_user(self, message: JsonObject) -> None:
        if self.messages and self.messages[-1]["role"] in self._traits.no_user_after and not self._held:
            self._append_to_last(message["content"])
        else:
            self._add_turn(message)

    def _add_turn(self, message: JsonObject) -> None:
        if self._held:
            message["content"] = content.joined([*self._held, message["content"]])
            self._held = []
        self._in_preamble = False
        self.messages.append(message)

    def _add_assistant(self, message: JsonObject, given: JsonObject, index: int) -> None:
        if self._held:
            self._release_held()
        self._unanswered_count = 0
        if given_calls := given.get("tool_calls"):
            message["tool_calls"] = [self._call(call, index) for call in given_calls]
            self._unanswered_count = len(given_calls)
        reasoning = given.get("reasoning_content") or given.get("reasoning", given.get("reasoning_content"))
        if isinstance(reasoning, str):
            message["reasoning"] = message["reasoning_content"] = message["thinking"] = reasoning
            if given_calls and message["content"] and not self._traits.text_beside_reasoned_calls:
                del message["thinking"]
        self._in_preamble = False
        self.messages.append(message)

    def _call(self, given: JsonObject, index: int) -> JsonObject:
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
        call_id = given.get("id")
        self._call_ids.add(call_id)
        if traits.short_call_ids:
            call_id = calls.short_call_id(call_id or "")
        return {
            "id": call_id or "",
            "type": "function",
            "function": {"name": function["name"], "arguments": arguments},
        }

    def _add_result(self, message: JsonObject, given: JsonObject, index: int) -> None:
        call_id = given.get("tool_call_id")
        goes_by_position = self._unanswered_count > 0 and (call_id is None or self._traits.verbatim)
        if not goes_by_position and (call_id is None or call_id not in self._call_ids):
            self._repairs.note(
                "orphaned_result", index, "is the result of a call that is not in the conversation"
            )
            self._fold(content.joined(["[Result of an earlier tool call]", message["content"]]))
            return
        self._unanswered_count -= 1
        if call_id is not None:
            message["tool_call_id"] = calls.short_call_id(call_id) if self._traits.short_call_ids else call_id
        if self._traits.verbatim and "tool" in given:
            message["tool"] = given["tool"]
        self._add_turn(message)

    def _add_instruction(self, message: JsonObject, given: JsonObject) -> None:
        traits = self._traits
        is_renamed = message["role"] == "developer" and not traits.has_developer_role
        if is_renamed:
            message["role"] = "system"
        if given.get("tools") and (traits.verbatim or message["role"] == "developer"):
            message["tools"] = given["tools"]
            self._release_held()
        elif not message["content"] and content.BILLING_HEADER in str(given.get("content")):
            return
        elif (
            self._in_preamble and self.messages and (is_renamed or message["role"] not in traits.inline_roles)
        ):
            if "tools" not in self.messages[-1]:
                self._append_to_last(message["content"])
                return
        elif not self._in_preamble and message["role"] not in traits.inline_roles:
            self._fold(message["content"])
            return
        self.messages.append(message)

    def _fold(self, body: Content) -> None:
        """Joins the turn before if it can: a new user turn makes some templates drop earlier reasoning."""
        if not self._held and self.messages and self.messages[-1]["role"] in ("user", "tool"):
            self._append_to_last(body)
        elif body:
            self._held.append(body)
        self._in_preamble = False

    def _append_to_last(self, body: Content) -> None:
        self._additions.setdefault(len(self.messages) - 1, []).append(body)

    def _release_held(self) -> None:
        if self._held:
            self._add_turn({"role": "user", "content": ""})

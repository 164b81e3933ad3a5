"""An agent's conversation in each dialect, which grows, forks, loses its start and is edited."""

import copy
import json

from tests.prompt.dialects import DIALECTS
from tests.support.rendering import TOOL
from warmroute.gateway.conversation_cache import dialects

CACHE_DIALECTS = {"chat": dialects.CHAT, "messages": dialects.MESSAGES, "responses": dialects.RESPONSES}
_WORDS = [
    "the",
    "file",
    "é",
    "港",
    "🧪",
    "\n",
    "  ",
    '"messages":[',
    "<|im_end|>",
    "</think>",
    "[INST]",
    "7",
    "a.py,",
]
_LATE_TOOL = {"name": "late", "description": "Found later."}


class Session:
    def __init__(self, dialect, rng):
        self.dialect, self.rng = dialect, rng
        self.items, self.number = [], 0
        self.instructions, self.with_tools = self.text(40), True
        self.style = rng.choice(({}, {"separators": (",", ":"), "ensure_ascii": False}, {"indent": 1}))
        self.is_list_first = rng.random() < 0.5
        self._add(("user", [self.text(30)]))

    def text(self, words):
        return " ".join(self.rng.choices(_WORDS, k=self.rng.randint(1, words)))

    def grow(self):
        rng, self.number = self.rng, self.number + 1
        first = len(self.items)
        if rng.random() < 0.7:
            ids = [f"call_{self.number}_{place}" for place in range(rng.choice((1, 1, 2)))]
            results = [("result", [self.text(60)], id_) for id_ in ids if rng.random() < 0.95]
            self._add(("call", rng.choice(([], [self.text(5)])), ids), *results or [("user", ["Stop."])])
        else:
            self._add(("assistant", [self.text(20)]), ("user", [self.text(9), self.text(9)]))
        if rng.random() < 0.7:
            self._think(first)
        if rng.random() < 0.2:
            self._add(("system", [self.text(4)]), ("user", [self.text(4)]))
        if rng.random() < 0.3:
            self.items += copy.deepcopy(rng.choice(self._oddities()))

    def change(self):
        rng = self.rng
        match rng.randrange(12):
            case 0:  # a fork from an earlier turn
                del self.items[-rng.randint(1, 4) :]
                self._add(("user", [self.text(9)]))
            case 1:
                del self.items[1 : rng.randint(2, 5)]
            case 2:
                self.items.insert(rng.randrange(len(self.items)), {"role": "user", "content": self.text(3)})
            case 3:
                self.instructions = self.text(40)
            case 4:
                self.with_tools = not self.with_tools
            case 5:  # the same request again
                return
        self.grow()

    def raw(self):
        body = DIALECTS[self.dialect][0]([("user", ["x"])], self.with_tools)
        field, items = CACHE_DIALECTS[self.dialect].field, copy.deepcopy(self.items)
        del body[field]
        if self.dialect == "chat":
            items.insert(0, {"role": "system", "content": self.instructions})
        elif self.dialect == "messages":
            header = f"x-anthropic-billing-header: cch={self.number};"
            body["system"] = [{"type": "text", "text": text} for text in (header, self.instructions)]
            if self.with_tools:
                body["tools"].append(_LATE_TOOL | {"input_schema": {}, "defer_loading": True})
            for item in [item for item in items if item["role"] == "user"][-2:]:
                if isinstance(item["content"], list):
                    item["content"][-1]["cache_control"] = {"type": "ephemeral"}
        else:
            body["instructions"] = self.instructions
        body["next_years_field"] = 1
        return json.dumps(
            {field: items} | body if self.is_list_first else body | {field: items}, **self.style
        ).encode()

    def _add(self, *history):
        body = DIALECTS[self.dialect][0]([("user", ["x"]), *history], False)
        self.items += body[CACHE_DIALECTS[self.dialect].field][1:]

    def _think(self, at):
        thought = self.text(12)
        if self.dialect == "chat":
            self.items[at]["reasoning_content"] = thought
        elif self.dialect == "messages":
            self.items[at]["content"].insert(0, {"type": "thinking", "thinking": thought, "signature": ""})
        else:
            self.items.insert(
                at, {"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]}
            )

    def _oddities(self):
        """Items that leave state in a reader, look back, or need repair."""
        user = {"role": "user", "content": "Go on."}
        if self.dialect == "chat":
            return [
                [{"role": "developer", "content": "More tools.", "tools": [TOOL]}, user],
                [{"role": "assistant", "content": None, "refusal": "No."}, user],
                [{"role": "tool", "tool_call_id": "gone", "content": "Lost."}],
                [{"role": "assistant", "content": ""}, user],
            ]
        if self.dialect == "messages":
            found = {"type": "tool_reference", "tool_name": "late"}
            return [
                [
                    {
                        "role": "user",
                        "content": [{"type": "tool_result", "tool_use_id": "c", "content": [found]}],
                    }
                ],
                [{"role": "system", "output_config": {"effort": self.rng.choice(("low", "high"))}}],
                [{"role": "user", "content": [{"type": "next_years_block"}]}],
                [{"role": "user", "content": [{"type": "image", "source": {"type": "file"}}]}],
                [{"role": "assistant", "content": "It is"}],
            ]
        shell = {"type": "local_shell_call", "id": "item", "call_id": "sh", "action": {"command": ["ls"]}}
        return [
            [{"type": "additional_tools", "tools": [{"type": "function", **_LATE_TOOL}]}],
            [{"type": "configuration_update", "reasoning": {"effort": self.rng.choice(("low", "high"))}}],
            [{"type": "next_years_item"}],
            [{"role": "user", "content": [{"type": "next_years_part"}]}],
            [shell, {"type": "local_shell_call_output", "id": "item", "output": "a.py"}],
        ]

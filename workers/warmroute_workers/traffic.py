"""Made-up coding agents, whose conversations give the status page something to show.

Most of each prompt is its own conversation's history, so a request on the wrong worker is slow.
"""

import http.client
import itertools
import json
import random
import threading
from typing import Any

from warmroute_workers.network import own_server

_AGENTS = 12
_SYSTEM_PROMPT = "You are a coding agent. Read the files that you are shown, and say what to do next. " * 12
_VERBS = ("load", "parse", "check", "merge", "store", "send", "count", "sort")
_NOUNS = ("order", "user", "price", "row", "event", "page", "token", "queue")
_EDIT_CHANCE = 0.04


class Traffic:
    """Each agent resends its growing conversation, pauses as if a tool ran, and at last starts afresh."""

    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        self._url, self._model = url, model
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._stopping = threading.Event()

    def __enter__(self) -> None:
        for number in range(_AGENTS):
            threading.Thread(target=self._work, args=[number], daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()

    def _work(self, number: int) -> None:
        chance = random.Random(number)
        for task in itertools.count(1):
            if self._stopping.wait(chance.uniform(0.1, 3)):
                return
            self._converse(f"agent{number + 1}-task{task}", chance)

    def _converse(self, task: str, chance: random.Random) -> None:
        messages = [{"role": "system", "content": _SYSTEM_PROMPT}]
        for turn in range(chance.randint(6, 9)):
            text = _source_file(chance) if turn else f"Find the bug for {task}."
            messages.append({"role": "user", "content": text})
            if turn > 2 and chance.random() < _EDIT_CHANCE:  # as agents do to save context
                messages[3] = {"role": "user", "content": f"[output cleared at turn {turn}]"}
            reply = self._ask(messages, f"{task}-turn{turn + 1}")
            if reply is None or self._stopping.wait(chance.uniform(0.3, 2)):
                return
            messages.append({"role": "assistant", "content": reply["content"] or ""})

    def _ask(self, messages: list[dict[str, str]], request_id: str) -> Any:
        """None if the router refuses, as at the end of the context. The status page counts those."""
        body = json.dumps({"model": self._model, "messages": messages, "max_tokens": 24})
        headers = self._headers | {"X-Request-Id": request_id}  # so that the page shows whose turn it was
        try:
            with own_server(self._url, timeout_s=600) as connection:
                connection.request("POST", "/v1/chat/completions", body, headers)
                response = connection.getresponse()
                return json.load(response)["choices"][0]["message"] if response.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None


def _source_file(chance: random.Random) -> str:
    lines = []
    for _ in range(chance.randint(25, 50)):
        verb, other_verb, noun = chance.choice(_VERBS), chance.choice(_VERBS), chance.choice(_NOUNS)
        lines.append(
            f"def {verb}_{noun}({noun}):\n    return {other_verb}({noun}, {chance.randrange(100)})\n"
        )
    return "\n".join(lines)

"""What an RL trainer sends."""

import re
import shlex

from tests.support.shared import REPOSITORY

GENERATE = "/inference/v1/generate"


def rollout(prompt_ids, max_tokens, **sampling):
    """A body for GENERATE, whose reply has exactly `max_tokens`."""
    sampling = {"max_tokens": max_tokens, "ignore_eos": True, **sampling}
    return {"token_ids": list(prompt_ids), "sampling_params": sampling}


def running_count(workers):
    return sum(worker.open_requests() for worker in workers)


def open_session(router, **fields):
    """The path of a new session."""
    answer = router.post("/sessions", fields)
    assert answer.status == 200, answer.body
    return f"/sessions/{answer.json()['session_id']}"


def traces_of(router, session, query=""):
    answer = router.get(f"{session}/traces{query}")
    assert answer.status == 200, answer.body
    return answer.json()


def recipe_flags():
    page = (REPOSITORY / "docs/recipes/rl-trainer.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search(r"^\$ warmroute serve (.*)", page, re.MULTILINE)[1])
    pairs = zip(words[::2], words[1::2], strict=True)
    return [f"{name}={value}" for name, value in pairs if name not in ("--model", "--worker")]

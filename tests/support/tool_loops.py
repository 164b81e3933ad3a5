"""A tool loop and then a user's message, on real vLLM with a template that drops thoughts."""

import contextlib
import random
import tempfile
import time
from pathlib import Path

from tests.support.cluster import WARMROUTE, wait_until
from tests.support.models import THOUGHT_DROPPING_TEMPLATE
from tests.support.real import REAL_MODEL, SMALL_CACHE, running, vllm_command

_WORDS = "the a file line test value error fails passes reads returns name list first last one two is in of"


@contextlib.contextmanager
def dropping_workers(count):
    """Gives the workers, and the rendering settings for their routers."""
    with tempfile.TemporaryDirectory(prefix="template-") as folder:
        template = Path(folder, "template.jinja")
        template.write_text(THOUGHT_DROPPING_TEMPLATE)
        command = [*WARMROUTE, "worker", f"--model={REAL_MODEL}", f"--vllm={vllm_command()}"]
        command += [f"--chat-template={template}", "--reasoning-parser=none"]
        vllm_flags = [*SMALL_CACHE, "--enable-scale-out"]  # the latter lets other routers ask them to render
        with running(
            lambda port: [*command, f"--port={port}", "--", *vllm_flags], count, {"VLLM_SERVER_DEV_MODE": "1"}
        ) as workers:
            yield workers, {"served_model_name": None, "chat_template": str(template)}


def ask(server, messages, max_tokens, **fields):
    body = {"model": REAL_MODEL, "messages": messages, "max_tokens": max_tokens, "temperature": 0, **fields}
    answer = server.post("/v1/chat/completions", body)
    assert answer.status == 200, answer.body
    return answer.json()


def computed_tokens(reply):
    usage = reply["usage"]
    return usage["prompt_tokens"] - (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def run_loop(server, seed, steps=3, result_words=200, **fields):
    """Has a made-up loop answered, since the model calls no tools. Returns it with the next user message."""
    chance = random.Random(seed)

    def words(count):
        return " ".join(chance.choices(_WORDS.split(), k=count))

    messages = [{"role": "user", "content": f"Find out why {words(60)}."}]
    for step in range(steps):
        call = {"id": f"c{step}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        messages.append({"role": "assistant", "content": "", "reasoning": words(30), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": words(result_words)})
    answer = ask(server, messages, 8, **fields)["choices"][0]["message"]["content"]
    question = {"role": "user", "content": "Thank you. What is the capital of France?"}
    return [*messages, {"role": "assistant", "content": answer}, question]


def pause(workers):
    """Until a second has passed in which no worker computed a prompt."""

    def prompt_tokens():
        # vLLM's counters show a step only once it has ended, and so does the reply to this one token.
        assert all(
            each.post("/v1/completions", {"prompt": [5], "max_tokens": 1}).status == 200 for each in workers
        )
        return sum(each.metric("vllm:prompt_tokens_total") for each in workers)

    def stays_idle():
        before = prompt_tokens()
        time.sleep(1)
        return prompt_tokens() - before == len(workers)

    wait_until(stays_idle, timeout_s=300)

"""The official SDKs, through a router, on real vLLM with its tool parser."""

import json
import uuid

import pytest

from tests.support.real import BLOCK_TOKENS, REAL_MODEL
from tests.support.sdks import AGENTS

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(1500)]

QUESTION = "I fly to France tomorrow and do not know what to pack. What is the weather in Paris right now?"
# The small model would otherwise spend its tokens on white space, which the grammar allows.
GREEDY = {"temperature": 0, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def router(real_cluster, real_workers):
    return real_cluster.add_router(workers=real_workers)


@pytest.mark.parametrize("stream", [True, False])
def test_a_forced_tool_loop_in_three_dialects_shares_one_cache(router, stream):
    salt, sizes = uuid.uuid4().hex, []
    for kind in AGENTS:
        agent = kind(router, REAL_MODEL, QUESTION, stream=stream, cache_salt=salt, **GREEDY)
        first = agent.turn(force=True, max_tokens=100)
        assert not first.is_cut
        assert first.called()[0] in [("weather", {"city": city}) for city in ("Paris", "Oslo")]
        agent.answer(first, "22 degrees")
        second = agent.turn(max_tokens=8)
        assert second.text
        assert second.cached_tokens > first.prompt_tokens - BLOCK_TOKENS
        if sizes:
            assert first.cached_tokens == (first.prompt_tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS > 0
        sizes.append((first.prompt_tokens, second.prompt_tokens))
    assert sizes[0] == sizes[1] == sizes[2]


@pytest.mark.parametrize("kind", AGENTS)
def test_a_call_cut_at_the_cap_is_reported_as_cut(router, kind):
    turn = kind(router, REAL_MODEL, QUESTION, stream=True, **GREEDY).turn(force=True, max_tokens=19)
    assert turn.is_cut
    ((_, name, arguments),) = turn.calls
    assert name == "weather"
    assert not json.dumps(arguments).endswith(('"}', '}"'))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Say hello."}], "logprobs": True}),
        ("/v1/completions", {"prompt": ["One, two,", "The capital of France"], "logprobs": 1}),
    ],
)
def test_the_folded_stream_is_what_vllm_gives_whole(router, real_workers, path, fields):
    body = {"model": REAL_MODEL, "max_tokens": 5, "temperature": 0, "return_token_ids": True, **fields}
    ours, theirs = (significant(server.post(path, body).json()) for server in (router, real_workers[0]))
    for reply in (ours, theirs):
        del reply["id"], reply["created"], reply["usage"]["prompt_tokens_details"]
    assert ours == theirs


def significant(value):
    """Without null fields, and with floats as their type: batching changes their last digits."""
    if isinstance(value, dict):
        return {name: significant(item) for name, item in value.items() if item not in (None, [])}
    if isinstance(value, list):
        return [significant(item) for item in value]
    return float if isinstance(value, float) else value

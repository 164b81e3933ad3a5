"""Prefill ahead on real vLLM."""

import pytest

from tests.support.cluster import Cluster
from tests.support.real import BLOCK_TOKENS, REAL_MODEL
from tests.support.tool_loops import ask, computed_tokens, dropping_workers, pause, run_loop

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

MESSAGE_TOKENS = 20  # the user's, with the template's around it


def test_a_user_turn_computes_little_more_than_its_message_and_answers_the_same():
    with dropping_workers(1) as (workers, render), Cluster(REAL_MODEL, **render) as cluster:

        def user_turn(flag):
            router = cluster.add_router(flag, workers=workers)
            messages = run_loop(router, seed=1, cache_salt=flag)
            pause(workers)
            reply = ask(router, messages, 16, cache_salt=flag, return_token_ids=True)
            return reply, router.metric("warmroute_prefill_ahead_tokens_total", outcome="used")

        (ahead, used_tokens), (plain, none) = user_turn("--prefill-ahead"), user_turn("--no-prefill-ahead")
    assert computed_tokens(ahead) < MESSAGE_TOKENS + BLOCK_TOKENS
    assert computed_tokens(plain) == computed_tokens(ahead) + used_tokens > 600
    assert none == 0
    assert ahead["choices"][0]["token_ids"] == plain["choices"][0]["token_ids"]
    assert ahead["choices"][0]["message"]["content"]

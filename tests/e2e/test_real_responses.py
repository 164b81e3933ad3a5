"""The parts of Responses that rest on what vLLM really sends or takes."""

import pytest

from tests.support.real import BLOCK_TOKENS, REAL_MODEL
from tests.support.sdks import WEATHER, openai_client

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def client(real_cluster, real_workers):
    return openai_client(real_cluster.add_router(workers=real_workers)).responses


@pytest.mark.parametrize("extra", [{}, {"stop": ["never this"]}])
def test_logprobs_spell_the_answer_and_a_top_p_of_zero_is_greedy(client, extra):
    reply = client.create(
        model=REAL_MODEL,
        input="What is the capital of France?",
        top_p=0,
        top_logprobs=2,
        max_output_tokens=24,
        extra_body=extra,
    )
    (part,) = reply.output[0].content
    assert "".join(entry.token for entry in part.logprobs) == part.text
    assert len(part.logprobs) == reply.usage.output_tokens - (reply.status == "completed")
    assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in part.logprobs)


def test_a_required_call_is_to_an_allowed_tool(client):
    tools = [{"type": "function", **WEATHER}, {"type": "function", **WEATHER, "name": "population"}]
    choice = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "population"}],
    }
    reply = client.create(
        model=REAL_MODEL,
        input="What is the weather in Paris?",
        tools=tools,
        tool_choice=choice,
        temperature=0,
        max_output_tokens=40,
        extra_body={"repetition_penalty": 1.3},
    )
    assert {item.name for item in reply.output if item.type == "function_call"} == {"population"}


def test_a_compaction_finds_its_history_cached(client):
    asked = {"model": REAL_MODEL, "temperature": 0, "max_output_tokens": 8}
    first = client.create(input="We agreed to launch on Tuesday, and to tell support first. " * 8, **asked)
    compacted = client.compact(model=REAL_MODEL, previous_response_id=first.id, extra_body=asked)
    assert compacted.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - BLOCK_TOKENS
    assert client.create(input=[*compacted.output, {"role": "user", "content": "When?"}], **asked).output_text

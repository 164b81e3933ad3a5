import json

import anthropic
import openai
import pytest

from tests.api.streams import HI, anthropic_reading, openai_reading
from warmroute.api.errors import anthropic_error, openai_error, responses_error
from warmroute.errors import ContextOverflowError, Fault, RequestError


@pytest.mark.parametrize("fault", Fault)
def test_both_sdks_read_every_fault(fault):
    error = RequestError("The cause.", fault, param="field")
    reply = openai_error(error, "req_1")
    with pytest.raises(openai.APIStatusError) as caught:
        openai_reading(reply.body, reply.status, reply.headers).models.list()
    assert (caught.value.body["message"], caught.value.param, caught.value.request_id) == (
        "The cause.",
        "field",
        "req_1",
    )
    reply = anthropic_error(error, "req_1")
    with pytest.raises(anthropic.APIStatusError) as caught:
        anthropic_reading(reply.body, reply.status, reply.headers).messages.count_tokens(
            model="m", messages=HI
        )
    assert caught.value.body["error"]["message"].endswith("The cause.")
    assert caught.value.request_id == "req_1"


@pytest.mark.parametrize(("prompt_tokens", "maximum"), [(5000, 4096), (4096, 4095)])
def test_overflow_is_worded_so_that_clients_compact(prompt_tokens, maximum):
    error = ContextOverflowError(prompt_tokens, 4096)
    reply = anthropic_error(error, "r")
    message = f"prompt is too long: {prompt_tokens} tokens > {maximum} maximum"
    assert (reply.status, json.loads(reply.body)["error"]["message"]) == (400, message)
    for worded in (openai_error, responses_error):
        reply = worded(error, "r")
        assert (reply.status, json.loads(reply.body)["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("fault", "statuses"),
    [
        (Fault.OVERLOADED, [503, 503, 529]),
        (Fault.RATE_LIMITED, [429, 503, 429]),
        (Fault.UNAVAILABLE, [503] * 3),
    ],
)
@pytest.mark.parametrize(("wait_s", "header"), [(None, "2"), (0, "1"), (2.2, "3"), (float("inf"), "60")])
def test_overload_has_a_status_and_a_wait_that_the_client_retries(fault, statuses, wait_s, header):
    error = RequestError("Busy.", fault, retry_after_s=wait_s)
    replies = [worded(error, "r") for worded in (openai_error, responses_error, anthropic_error)]
    assert [reply.status for reply in replies] == statuses
    assert {reply.headers["Retry-After"] for reply in replies} == {header}

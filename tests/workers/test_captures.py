"""The simulated worker against recordings of real vLLM servers."""

import base64
import json
from pathlib import Path

import msgspec
import pytest

from tests.support.cluster import Answer, Cluster
from tests.support.models import tiny_model
from tests.workers.test_contract import replay

CAPTURES = Path(__file__).with_name("captures")
# Fields of vLLM's that no router reads.
LEFT_OUT = {"system_fingerprint", "created_cache_tokens", "permission"}


def lines(name):
    return [json.loads(line) for line in (CAPTURES / name).read_text().splitlines()]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("model"), config={"vocab_size": 49152})  # the recorded model's
    with Cluster(model, served_model_name="smol") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def worker(cluster):
    return cluster.add_worker(block_tokens=32, context_tokens=4096)


def shape(value, path=""):
    """Each place in a JSON value that is not null, with its type."""
    if isinstance(value, dict) and not path.endswith("top_logprobs[]"):
        return {each for key in value.keys() - LEFT_OUT for each in shape(value[key], f"{path}.{key}")}
    if isinstance(value, list):
        return {each for item in value for each in shape(item, f"{path}[]")}
    return set() if value is None else {f"{path}: {type(value).__name__}"}


def documents(body):
    return Answer(0, None, body).events() if body.startswith(b"data: ") else [json.loads(body or "null")]


def outcome(replies, counts_prompt):
    """What does not depend on the model's words."""
    errors = [reply["error"]["code"] for reply in replies if reply and "error" in reply]
    choices = [choice for reply in replies if reply for choice in reply.get("choices", [])]
    finishes = sorted((each["index"], each["finish_reason"]) for each in choices if each["finish_reason"])
    usage = (replies[-1] or {}).get("usage") or {}
    return errors, finishes, usage.get("completion_tokens"), counts_prompt and usage.get("prompt_tokens")


@pytest.mark.parametrize(
    "recorded",
    [
        pytest.param(line, id=f"{version}-{line['name']}")
        for version in ("0.32.0", "0.35.0")
        for line in lines(f"http-{version}.jsonl")
    ],
)
def test_http_exchanges(worker, recorded):
    body = recorded.get("request")
    sent = body.encode() if isinstance(body, str) else body
    answer = worker.request(recorded["method"], recorded["path"], sent, recorded.get("request_headers", ()))
    ours, theirs = documents(answer.body), documents(recorded["body"].encode())
    assert answer.status == recorded["status"]
    has_ids = isinstance(body, dict) and ("prompt" in body or "kv_transfer_params" in body)
    assert outcome(ours, has_ids) == outcome(theirs, has_ids)
    assert shape(theirs) - shape(ours) <= {"[].error.param: str"}


def renamed(events, names):
    """Events with each hash replaced by its order of appearance, since hashes are opaque."""
    for event in events:
        if "block_hashes" in event:
            event["block_hashes"] = [names.setdefault(each, len(names)) for each in event["block_hashes"]]
        if event.get("parent_block_hash") is not None:
            event["parent_block_hash"] = names[event["parent_block_hash"]]
    return events


def test_cached_tokens_and_events_of_a_cache_that_evicts(cluster):
    meta, *recording = lines("kv-events-0.35.0.jsonl")
    worker = cluster.add_worker(block_tokens=meta["block_size"], block_count=meta["num_gpu_blocks"])
    generated = {}  # the recorded model's tokens, and ours in their place
    for line in recording:
        if line["kind"] == "reset":
            assert worker.post("/reset_prefix_cache").json() == line["response"]
        elif line["kind"] == "request":
            prompt = [generated.get(each, each) for each in line["request"]["prompt"]]
            reply = worker.post("/v1/completions", line["request"] | {"prompt": prompt}).json()
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == line["cached_tokens"], line[
                "name"
            ]
            if len(line["output_token_ids"]) > 1:
                generated = dict(zip(line["output_token_ids"], reply["choices"][0]["token_ids"], strict=True))
    payloads = [base64.b64decode(line["frames"][2]) for line in recording if line["kind"] == "pub"]
    theirs = [msgspec.msgpack.decode(payload)[1] for payload in payloads]
    for event in (event for batch in theirs for event in batch if "token_ids" in event):
        event["token_ids"] = [generated.get(each, each) for each in event["token_ids"]]
    our_names, their_names = {}, {}
    ours = [renamed(batch, our_names) for _, batch in replay(worker)]
    assert ours == [renamed(batch, their_names) for batch in theirs]

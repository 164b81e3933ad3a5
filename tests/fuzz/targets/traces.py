"""Mooncake and WEKA traces and our own captures, from a file to the prompts that replay sends."""

import gzip
import json
import tempfile
from pathlib import Path

from tests.workers.sizing.test_capture_format import write
from warmroute.errors import SetupError
from warmroute_workers.replay.traces import read_trace, trace_settings
from warmroute_workers.replay.workload import block_keys, reshape
from warmroute_workers.sizing.growth import doubled

WORDS = [
    b"null",
    b"[]",
    b"-1",
    b"0",
    b"1e308",
    b"99999999999999999999",
    b'"requests":[],',
    b'"shares":null,',
    b"\n",
]


def seeds():
    mooncake = [
        {"timestamp": at, "input_length": 900, "output_length": 5, "hash_ids": [0, at]} for at in (1, 7)
    ]
    request = {"t": 1, "in": 200, "out": 9, "hash_ids": [1, 2, 5], "api_time": 2, "stop": "tool_use"}
    subagent = {
        "t": 4,
        "duration_ms": 900,
        "requests": [{"in": 300, "out": 0, "hash_runs": [[1, 2], [7, 2]]}],
    }
    weka = {"block_size": 64, "system_tokens": 70, "requests": [request, subagent, subagent, request]}
    with tempfile.TemporaryDirectory() as folder:
        prompts = [[1] * 9, [1] * 19, [1] * 5 + [2] * 9, [1] * 30, [7]]
        capture = write(Path(folder, "capture"), prompts, writers=2, cached=[0, 8, 4, 20, 0]).read_bytes()
    lines = "\n".join(map(json.dumps, mooncake)).encode()
    return [lines, json.dumps(weka).encode(), capture, gzip.compress(lines)]


def check(data):
    with tempfile.NamedTemporaryFile(suffix=".gz" if data.startswith(b"\x1f") else ".jsonl") as file:
        file.write(data)
        file.flush()
        try:
            trace_settings(Path(file.name))
            conversations = read_trace(Path(file.name), fan_out=True)
        except SetupError:
            return
    if conversations := reshape(conversations, context_tokens=131_072, max_pause_s=20)[0]:
        for conversation in doubled(conversations, 0):
            assert 0 <= conversation.start_s < float("inf")
            for turn in conversation.turns:
                assert len(block_keys(turn.pieces, 64)) == turn.prompt_tokens // 64
                assert turn.output_tokens > 0 and turn.pause_s >= 0

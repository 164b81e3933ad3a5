"""Conversations with images, on two real workers of a small vision model."""

import base64
import struct
import threading
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.cluster import WARMROUTE, Cluster
from tests.support.real import BLOCK_TOKENS, SMALL_CACHE, running, vllm_command

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHAT = "/v1/chat/completions"
# Whole, an image is one pass of the encoder, where its tiles would be seventeen.
ONE_PASS = ['--mm-processor-kwargs={"do_image_splitting": false}', "--skip-mm-profiling"]
COLOURS = {"red": b"\xff\0\0", "blue": b"\0\0\xff"}


@pytest.fixture(scope="module")
def workers():
    command = [*WARMROUTE, "worker", f"--model={MODEL}", f"--vllm={vllm_command()}"]
    with running(lambda port: [*command, f"--port={port}", "--", *SMALL_CACHE, *ONE_PASS], 2) as servers:
        yield servers


@pytest.fixture(scope="module")
def router(workers):
    with Cluster(MODEL, served_model_name=None) as cluster:
        yield cluster.add_router("--private-media=127.0.0.1", workers=workers)


def image(colour, **fields):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress((b"\0" + COLOURS[colour] * 64) * 64)
    png = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND")))
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"},
        **fields,
    }


def question(part):
    return {"role": "user", "content": [part, {"type": "text", "text": "What color is the image?"}]}


def ask(server, *messages, **fields):
    return server.post(
        CHAT, {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 10, **fields}
    )


def reply_of(answer):
    assert answer.status == 200, answer.body
    return answer.json()["choices"][0]["message"]


def test_each_conversation_returns_to_the_worker_that_holds_its_image(router, workers):
    """The two differ in nothing but the image."""
    first_turns = {}
    for colour, other in zip(COLOURS, workers, strict=True):
        assert router.post("/admin/workers/drain", {"url": other.url}).status == 200
        first_turns[colour] = ask(router, question(image(colour)))
        assert router.post("/admin/workers/undrain", {"url": other.url}).status == 200
        router.wait_for(workers)
    assert len({turn.headers["x-warmroute-worker"] for turn in first_turns.values()}) == 2
    for colour, first in reversed(first_turns.items()):
        text = reply_of(first)["content"]
        assert colour in text.lower()
        history = [
            question(image(colour)),
            {"role": "assistant", "content": text},
            {"role": "user", "content": "Why?"},
        ]
        second = ask(router, *history, max_tokens=1)
        assert second.headers["x-warmroute-worker"] == first.headers["x-warmroute-worker"]
        cached_tokens = second.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert cached_tokens > first.json()["usage"]["prompt_tokens"] - BLOCK_TOKENS


def test_a_client_cannot_name_anothers_image(router, workers):
    named = {"type": "image_url", "image_url": {}, "uuid": "holiday"}
    worker, other = workers
    assert router.post("/admin/workers/drain", {"url": other.url}).status == 200
    assert "red" in reply_of(ask(worker, question(image("red", uuid="holiday"))))["content"].lower()
    theirs = {"cache_salt": "another client"}
    assert "red" in reply_of(ask(worker, question(named), **theirs))["content"].lower()  # vLLM alone
    assert ask(router, question(named), **theirs).status == 400
    assert (
        "blue" in reply_of(ask(router, question(image("blue", uuid="holiday")), **theirs))["content"].lower()
    )


def test_the_router_downloads_an_image_and_a_worker_does_not(router, workers, tmp_path):
    (tmp_path / "a.png").write_bytes(base64.b64decode(image("blue")["image_url"]["url"].partition(",")[2]))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{files.server_port}/a.png"}}
        routed, direct = ask(router, question(part)), ask(workers[0], question(part))
        files.shutdown()
    assert "blue" in reply_of(routed)["content"].lower()
    assert direct.status != 200 and b"allowed domains" in direct.body

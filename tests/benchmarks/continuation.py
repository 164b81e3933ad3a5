"""The router's CPU for one more turn of a long conversation, by the way that the turn is sent.

    python -m tests.benchmarks.continuation

Qwen3's vocabulary and template, on a simulated worker. A turn adds about 500 tokens and gets a short reply.
"""

import json
import statistics
import time

import psutil
from websockets.sync.client import connect

from tests.benchmarks.scaling import conversation, source_text, thread_seconds
from tests.support.cluster import Cluster, Reply
from tests.support.models import shared_model

HISTORY_CHARACTERS = (80_000, 580_000)
TURN_CHARACTERS = 2000
TURN_COUNT = 12
WAYS = ("Whole history, conversation cache off", "Whole history", "`previous_response_id`", "WebSocket")


def measure(router, way, characters):
    """The prompt's tokens, and the median CPU seconds of a turn."""
    text = source_text(characters + TURN_COUNT * TURN_CHARACTERS)
    new = conversation(way + text[:characters], TURN_CHARACTERS)["messages"]
    history, previous_id, costs_s = [], None, []
    process = psutil.Process(router.process.pid)
    with connect(router.url.replace("http", "ws") + "/v1/responses", proxy=None, max_queue=None) as socket:
        for start in range(characters, len(text), TURN_CHARACTERS):
            history += new
            body = {"stream": True, "store": way == WAYS[2]}
            body |= (
                {"input": history} if way in WAYS[:2] else {"input": new, "previous_response_id": previous_id}
            )
            before_s = sum(thread_seconds(process))
            if way == WAYS[3]:
                socket.send(json.dumps({"type": "response.create", **body}))
                last = next(
                    event
                    for event in map(json.loads, socket)
                    if event["type"] in ("response.completed", "error")
                )
            else:
                last = router.post("/v1/responses", body).events()[-1]
            time.sleep(0.05)  # the worker's KV events belong to the turn
            costs_s.append(sum(thread_seconds(process)) - before_s)
            history += last["response"]["output"]
            previous_id = last["response"]["id"]
            new = [{"role": "user", "content": text[start : start + TURN_CHARACTERS]}]
    return last["response"]["usage"]["input_tokens"], statistics.median(costs_s[3:])


def main():
    with Cluster(shared_model("qwen3", "qwen3")) as cluster:
        cluster.add_worker(context_tokens=262_144).script(Reply(text="Done.", repeat=True))
        uncached = cluster.add_router("--conversation-cache-mib=0", "--probe-interval-s=5")
        cached = cluster.add_router("--probe-interval-s=5")
        for way in WAYS:
            results = [
                measure(uncached if way == WAYS[0] else cached, way, size) for size in HISTORY_CHARACTERS
            ]
            cells = (f"{cpu_s * 1e3:.1f} ms at {tokens:,} tokens" for tokens, cpu_s in results)
            print(f"| {way} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Records the exchanges that stand in for SGLang in CI: python -m tests.fleet.engines.sglang.record URL"""

import json
import sys
import time
from array import array
from pathlib import Path

import zmq

from tests.support.cluster import Server
from tests.support.engines import engine
from tests.support.real import REAL_MODEL
from warmroute.fleet.engines.info import Parsers
from warmroute.fleet.engines.worker_request import WorkerRequest
from warmroute.request import Conversation, Prompt, PromptMode, Request, WorkerRoute

RECORDING = Path(__file__).with_name("sglang-0.5.23.json")
IDS = list(range(1000, 1070))
_INFO_KEYS = (
    *("version", "page_size", "max_total_num_tokens", "dp_size", "max_running_requests", "kv_events"),
    *("disable_radix_cache", "enable_cache_report", "tool_call_parser", "reasoning_parser"),
    *("enable_priority_scheduling", "schedule_low_priority_values_first"),
)
_METRICS = ("num_running_reqs", "num_queue_reqs", "token_usage", "realtime_tokens_total")


def ask(name, ids=IDS, route=WorkerRoute.CHAT, max_tokens=3, options=(), **fields):
    options = {"temperature": 0, **dict(options)}
    request = Request(route=route, model=None, input=Conversation(messages=[]), options=options)
    stub = {"messages": [{"role": "user", "content": "Hi"}]} if route is WorkerRoute.CHAT else {}
    prompt = Prompt(
        mode=PromptMode.IDS, ids=array("I", ids), ids_json=json.dumps(ids).encode(), worker_fields=stub
    )
    return WorkerRequest(
        request=request,
        prompt=prompt,
        model_name=REAL_MODEL,
        request_id=name,
        max_tokens=max_tokens,
        **fields,
    )


ASKS = {
    "cold": ask("cold", stop_ids=[2]),
    "longer": ask("longer", IDS + IDS, priority=0),
    "whole-blocks": ask("whole-blocks", IDS[:64], WorkerRoute.COMPLETIONS),
    "salted": ask("salted", salt="pepper", whole_reply=True),
    "salted-longer": ask("salted-longer", IDS + IDS, salt="pepper"),
    "salted-again": ask("salted-again", IDS + IDS, salt="pepper"),
    "stopped": ask("stopped", IDS[:3], options={"logit_bias": {"28": 100}, "stop": [","]}),
    "past-the-context": ask("past-the-context", [5] * 600),
    "no-room": ask("no-room", [5] * 500, max_tokens=100),
    "past-the-scheduler": ask("past-the-scheduler", [5] * 510, max_tokens=1),
}


def record(server):
    info = server.get("/server_info").json()
    told = {"priority_sign": -1, "parsers": Parsers("hermes", None)}
    sglang = engine("SGLang", vocabulary_size=49152, **told)
    with zmq.Context.instance().socket(zmq.SUB) as events:
        events.subscribe("")
        events.connect("tcp://{endpoint_host}:{endpoint_port_base}".format(**info["kv_events"]))
        time.sleep(1)

        def exchange(path, body):
            answer, payloads = server.post(path, body), []
            while events.poll(1500):
                payloads.append(events.recv_multipart()[-1].hex())
            return {
                "request": body,
                "status": answer.status,
                "reply": answer.body.decode(),
                "events": payloads,
            }

        flush = exchange("/flush_cache", {})
        calls = {name: sglang.write(each) for name, each in ASKS.items()}
        exchanges = {
            name: exchange(call.path, json.loads(b"".join(call.body))) for name, call in calls.items()
        }
    lines = server.open("GET", "/metrics").read().decode().splitlines()
    pages = {
        "/server_info": {key: info[key] for key in _INFO_KEYS},
        "/v1/models": server.get("/v1/models").json(),
        "/metrics": "\n".join(line for line in lines if any(f"sglang:{name}" in line for name in _METRICS)),
    }
    recorded = {**pages, "flush": flush, **exchanges}
    rows = (
        f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in recorded.items()
    )
    RECORDING.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    record(Server(sys.argv[1]))

"""TLS, spans, memory for bodies, and clients that stop reading."""

import http.server
import json
import socket
import ssl
import threading
import urllib.request

import trustme
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.cluster import free_port, wait_until

COMPLETION = {"prompt": "hello", "max_tokens": 4}


def start_post(router, body, length=None):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", router.port))
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % (length or len(body))
    client.sendall(head + body)
    return client


def test_a_stream_goes_over_tls(cluster, tmp_path):
    authority, port, context = trustme.CA(), free_port(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    authority.configure_trust(context)
    flags = [
        f"--model={cluster.settings.model}",
        "--served-model-name=sim",
        f"--worker={cluster.workers[0].url}",
    ]
    process = cluster.run("serve", *flags, f"--port={port}", f"--tls-cert={tmp_path / 'tls.pem'}")
    url, body = f"https://127.0.0.1:{port}/v1/completions", json.dumps(COMPLETION | {"stream": True}).encode()
    reply = process.wait_until(lambda: urllib.request.urlopen(url, body, context=context).read())
    assert reply.endswith(b"data: [DONE]\n\n")

    for greeting in [b"", b"GET / HTTP/1.1\r\n\r\n"] * 10:  # handshakes that never end, or fail
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(greeting)
    with socket.create_connection(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)):
        metrics_url = f"https://127.0.0.1:{port}/metrics"
        wait_until(
            lambda: (
                b"warmroute_connections 3.0" in urllib.request.urlopen(metrics_url, context=context).read()
            )
        )
    assert process.terminate() == 0 and '"error"' not in process.output()


def test_spans_join_the_clients_trace_and_parent_the_workers(cluster):
    spans = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            spans.extend(export.resource_spans[0].scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        router = cluster.add_router(f"--otlp-endpoint=http://127.0.0.1:{collector.server_port}")
        router.post("/v1/completions", COMPLETION, {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
        assert router.process.terminate() == 0
        collector.shutdown()
    *stages, request = spans
    assert [span.name for span in spans] == ["prepare", "queue", "prefill", "decode", "POST /v1/completions"]
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == ("a" * 32, "b" * 16)
    assert {span.parent_span_id for span in stages} == {request.span_id}
    assert cluster.workers[0].requests()[-1]["headers"]["traceparent"].split("-")[2] == request.span_id.hex()


def test_open_bodies_are_bounded_together(cluster):
    router = cluster.add_router("--max-pending-mib=1")
    with start_post(router, b" " * (1 << 20), length=2 << 20):
        wait_until(lambda: router.metric("warmroute_open_body_bytes") == 1 << 20)
        refusal = router.post("/v1/completions", COMPLETION)
        assert (refusal.status, refusal.headers["retry-after"]) == (503, "2")
    wait_until(lambda: router.metric("warmroute_open_body_bytes") == 0)
    assert router.post("/v1/completions", COMPLETION).status == 200


def test_a_client_that_stops_reading_is_dropped(cluster):
    router = cluster.add_router("--client-timeout-s=0.5")
    endless = COMPLETION | {"stream": True, "max_tokens": 100_000, "ignore_eos": True}
    with start_post(router, json.dumps(endless).encode()):
        wait_until(lambda: router.metric("warmroute_requests_total", outcome="hung_up") == 1)
        wait_until(lambda: cluster.workers[0].open_requests() == 0)
    assert router.workers()[cluster.workers[0].url]["inflight"] == 0


def test_a_million_tokens_with_hundreds_of_tools_and_some_images_fit_the_defaults(cluster):
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "A" * (4 << 20)},
    }
    turn = [
        {"role": "user", "content": "1 2 3 4 5 " * 50},
        {"role": "assistant", "content": "6 7 8 9 0 " * 50},
    ]
    body = {
        "model": "sim",
        "messages": [*turn * 1000, {"role": "user", "content": [image] * 5}],
        "tools": [{"name": f"tool{number}", "input_schema": {"type": "object"}} for number in range(500)],
    }
    answer = cluster.add_router().post("/v1/messages/count_tokens", body)
    assert answer.json()["input_tokens"] > 1_000_000

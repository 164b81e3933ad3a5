"""A scripted OpenAI-compatible endpoint on loopback, for the ways in which real ones differ and fail."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 11, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 8}}


def chunk(delta, finish_reason=None, **fields):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {
        "id": "up-1",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "theirs",
        "choices": [choice],
        **fields,
    }


def stream(*events):
    body = "".join(f"data: {each if isinstance(each, str) else json.dumps(each)}\r\n\r\n" for each in events)
    return 200, {"content-type": "text/event-stream"}, body


def refusal(status, message, headers=(), **fields):
    return status, dict(headers), json.dumps({"error": {"message": message, **fields}})


HELLO = stream(
    chunk({"role": "assistant", "content": "Hel"}), chunk({"content": "lo"}, "stop", usage=USAGE), "[DONE]"
)


class Endpoint(ThreadingHTTPServer):
    """It gives its `replies` in turn, and then `usual`. Each may be a function of the request's body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reset()

    def reset(self, usual=HELLO):
        self.usual, self.replies, self.requests = usual, [], []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append({"path": self.path, "headers": dict(self.headers), "body": body})
        reply = self.server.replies.pop(0) if self.server.replies else self.server.usual
        status, headers, content = reply(body) if callable(reply) else reply
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # the router hangs up on a reply that it refuses
            self.wfile.write(content.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def endpoint():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()

"""A model hub on loopback."""

import contextlib
import hashlib
import http.server
import threading


class _Handler(http.server.BaseHTTPRequestHandler):
    """Serves single files, and has no listing. A mirror also leaves out the error codes."""

    def do_HEAD(self):
        _, _owner, repository, _resolve, revision, name = self.path.split("/", 5)
        hub = self.server
        commit = list(hub.commits)[-1] if revision == "main" else revision
        status, code = {"gated": (401, "GatedRepo"), "absent": (401, "RepoNotFound")}.get(
            repository, hub.answer(name) or (200, "")
        )
        if status == 200 and commit not in hub.commits:
            status, code = 404, "RevisionNotFound"
        if status == 200 and not (hub.commits[commit] / name).exists():
            status, code = 404, "EntryNotFound"
        if repository == "mirrored":
            code = ""
        if repository == "forbidden":
            status, code = 403, ""
        body = (hub.commits[commit] / name).read_bytes() if status == 200 else b""
        etag = hashlib.sha1(body).hexdigest()
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "ETag": etag, "Content-Length": len(body)}
        for header, value in headers.items():
            self.send_header(header, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving_hub(folder, cache, monkeypatch):
    """`commits` has each commit's folder, the newest last. `answer(name)` may give a status and its code."""
    from huggingface_hub import constants

    hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    hub.commits, hub.answer = {"a" * 40: folder}, lambda name: None
    hub.url = url = f"http://127.0.0.1:{hub.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()

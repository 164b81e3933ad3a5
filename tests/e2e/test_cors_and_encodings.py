"""CORS, and compressed bodies."""

import json

import pytest

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from warmroute.errors import SetupError
from warmroute.gateway.http.cors import check_origins
from warmroute.gateway.http.decompression import zstd
from warmroute.settings import ServerSettings

PAGE = "https://app.example"
KEY = {"x-api-key": "key"}
CHAT = {"model": "sim", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.add_worker()
        flags = ["--cors-origin=HTTPS://App.example:443/", "--api-key=key", "--max-body-mib=1"]
        yield cluster.add_router(*flags, admin_key="root")


def preflight(router, path, origin=PAGE):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key,x-other"}
    return router.request("OPTIONS", path, None, {"Origin": origin, **asked})


def test_a_preflight_needs_no_key(router):
    answer = preflight(router, "/v1/chat/completions")
    allowed = [answer.headers[f"access-control-allow-{what}"] for what in ("origin", "methods", "headers")]
    assert (answer.status, allowed) == (204, [PAGE, "POST", "x-api-key,x-other"])


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/v1/chat/completions", CHAT, KEY, 200),
        ("/v1/messages", CHAT | {"stream": True}, KEY, 200),
        ("/v1/messages", CHAT, {}, 401),
        ("/v1/nothing", CHAT, KEY, 404),
    ],
)
def test_replies_streams_and_errors_can_be_read_by_the_page(router, path, body, headers, status):
    answer = router.post(path, body, {"Origin": PAGE, **headers})
    assert (answer.status, answer.headers["access-control-allow-origin"]) == (status, PAGE)


def test_other_origins_and_the_operators_routes_get_no_leave(router):
    answers = [preflight(router, "/v1/messages", other) for other in (f"{PAGE}.test", f"{PAGE}:8443", "null")]
    answers.append(router.post("/v1/messages", CHAT, {"Origin": "http://app.example", **KEY}))
    for path in ("/admin/workers", "/%61dmin/workers", "/admin/nothing", "/metrics"):
        answers += [preflight(router, path), router.get(path, {"Origin": PAGE, **router.admin_headers})]
    assert not [name for answer in answers for name in answer.headers if name.lower().startswith("access-")]


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/chat", "https://*.example", ""])
def test_an_origin_that_no_browser_would_send_is_refused(origin):
    with pytest.raises(SetupError, match="cors_origin"):
        check_origins(ServerSettings(cors_origin=[origin]))


def test_zstd_is_read_within_the_limit_and_other_encodings_are_refused_in_the_dialect(router):
    def post(encoding, body):
        return router.post("/v1/messages", zstd.compress(body), {"content-encoding": encoding, **KEY})

    assert post("zstd", json.dumps(CHAT).encode()).status == 200
    assert post("zstd", b" " * (8 << 20)).status == 413
    refusal = post("br", b"{}")
    assert (refusal.status, refusal.json()["type"]) == (400, "error")
    assert "zstd" in refusal.json()["error"]["message"]

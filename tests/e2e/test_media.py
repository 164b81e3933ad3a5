"""Media URLs. Every server here is on loopback, and 127.0.0.2 stands for an address that may be reached."""

import asyncio
import base64
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import AsyncMock, Mock

import pytest

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.support.upstream import endpoint
from warmroute.api.openai.scoring import parse_rerank
from warmroute.errors import RequestError
from warmroute.gateway.http.downloads import _Guard, download_all, refuse_private
from warmroute.gateway.inference.rendered import RenderedRequest
from warmroute.gateway.media import resolve_urls

ALLOWED = "127.0.0.2"
DATA_URL = f"data:image/png;base64,{base64.b64encode(b'pixels').decode()}"


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, is_redirect, target = self.path.partition("/to/")
        content = bytes(2 << 20) if self.path == "/big" else b"pixels"
        self.send_response(302 if is_redirect else 404 if self.path == "/gone" else 200)
        self.send_header("Location", target)
        self.send_header("Content-Type", "image/png")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def serving(address):
    with ThreadingHTTPServer((address, 0), Files) as server:
        server.paths, server.url = [], f"http://{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def public():
    yield from serving(ALLOWED)


@pytest.fixture
def private():
    for server in serving("127.0.0.1"):
        yield server
    assert not server.paths


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("model"), config={"vision_config": {}, "audio_config": {}})
    with Cluster(model) as cluster, endpoint() as cluster.upstream:
        cluster.add_worker()
        yield cluster


@pytest.fixture(scope="module")
def router(cluster):
    hosted = f'[[models]]\nserved_model_name = "hosted"\nupstream = "{cluster.upstream.url}"'
    (config := cluster.folder / "warmroute.toml").write_text(f"[[models]]\n{hosted}")
    return cluster.add_router("--config", config, f"--private-media={ALLOWED}", "--max-body-mib=1")


def chat(*parts, model="sim"):
    return {"model": model, "max_tokens": 1, "messages": [{"role": "user", "content": list(parts)}]}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def requests_with(url):
    source = {"type": "image", "source": {"type": "url", "url": url}}
    responses = {
        "model": "sim",
        "input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}],
    }
    return [
        ("/v1/chat/completions", chat(image(url)) | {"stream": True}),
        ("/v1/chat/completions", chat({"image_url": url})),
        ("/v1/chat/completions", chat({"type": "video_url", "video_url": {"url": url}})),
        ("/v1/chat/completions", chat({"type": "audio_url", "audio_url": url})),
        (
            "/v1/chat/completions",
            chat({"type": "input_audio", "input_audio": {"data": url, "format": "wav"}}),
        ),
        ("/v1/messages", chat(source)),
        ("/v1/messages/count_tokens", chat(source)),
        ("/v1/responses", responses),
        ("/v1/responses/input_tokens", responses),
        ("/tokenize", chat(image(url))),
        ("/v1/rerank", {"model": "sim", "query": "a", "documents": [{"content": [image(url)]}]}),
        ("/v1/score", {"model": "sim", "text_1": {"content": [image(url)]}, "text_2": "a"}),
    ]


def test_a_worker_gets_the_data_and_never_a_url(cluster, router, public):
    for path, body in requests_with(f"{public.url}/to/{public.url}/cat%2F.png")[:-2] * 2:
        count = cluster.workers[0].request_count()
        answer = router.post(path, body)
        assert cluster.workers[0].request_count() > count, (path, answer.body)
        sent = json.dumps(cluster.workers[0].requests()[-1]["body"])
        assert DATA_URL in sent and ALLOWED not in sent, path
    assert public.paths[0].endswith("/cat%2F.png")


async def test_so_does_one_that_scores(public):
    """The simulated worker scores only text."""
    request = parse_rerank(requests_with(public.url)[-2][1]).request
    prepared = RenderedRequest(request=request, prompts=[], tenant=None, pool=None, adapter=None, salt=None)
    gateway = Mock(executor=Mock(run_if_huge=AsyncMock(side_effect=lambda _, work: work())))
    gateway.settings.server.private_media = [ALLOWED]
    await resolve_urls(gateway, Mock(), prepared)
    assert prepared.request.options["documents"] == [{"content": [image(DATA_URL)]}]


def test_no_route_reaches_a_private_address(cluster, router, public, private):
    count = cluster.workers[0].request_count()
    for url in (private.url, f"{public.url}/to/{private.url}/", "file:///cat.png"):
        for path, body in requests_with(url):
            answer = router.post(path, body)
            assert answer.status == 400 and b"media URL" in answer.body, (path, url)
    assert cluster.workers[0].request_count() == count


@pytest.mark.parametrize(
    "host",
    [
        "localhost",
        "2130706433",
        "0x7f.1",
        "0177.0.0.1",
        "127.1",
        "[::ffff:127.0.0.1]",
        "１２７.０.０.１",
        f"{ALLOWED}@127.0.0.1",
    ],
)
@pytest.mark.parametrize("model", ["sim", "hosted"])
def test_no_spelling_does(router, private, host, model):
    answer = router.post(
        "/v1/chat/completions", chat(image(f"http://{host}:{private.server_port}/"), model=model)
    )
    assert answer.status == 400 and b"media URL" in answer.body


def test_no_route_hands_a_private_address_to_an_upstream(cluster, router, private):
    count = len(cluster.upstream.requests)
    for path, body in requests_with(private.url):
        answer = router.post(path, body | {"model": "hosted"})
        assert (answer.status, len(cluster.upstream.requests)) == (400, count), path


def test_an_upstream_gets_the_url(cluster, router, public):
    assert router.post("/v1/chat/completions", chat(image(public.url), model="hosted")).status == 200
    assert public.url in str(cluster.upstream.requests)


def test_failed_downloads_say_why(router, public):
    def answer(*urls):
        return router.post("/v1/chat/completions", chat(*map(image, urls)))

    assert b"HTTP 404" in answer(f"{public.url}/gone").body
    assert b"not an http" in answer("/tmp/cat.png").body
    assert answer(f"{public.url}/big").status == 413
    assert b"at most 256" in answer(*[public.url] * 257).body


async def test_a_name_counts_as_the_address_that_it_resolves_to(monkeypatch, public, private):
    async def getaddrinfo(host, port, **_):
        address = {"inside.test": "127.0.0.1", "store.test": ALLOWED}[host]
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port))]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)
    store, inside = f"http://store.test:{public.server_port}/", f"http://inside.test:{private.server_port}/"
    assert await download_all([store], ["store.test"], lambda _: None) == {store: DATA_URL}
    for url in (inside, f"{store}to/{inside}"):
        with pytest.raises(RequestError, match="private"):
            await download_all([url], ["store.test"], lambda _: None)
    with pytest.raises(RequestError, match="private"):
        await refuse_private([store, inside], ["store.test"])


async def test_which_addresses_are_public():
    """Nothing is connected to."""
    permits = _Guard([]).permits
    inside = "0.0.0.0 10.0.0.1 100.64.0.1 169.254.0.1 172.16.0.1 192.168.0.1 224.0.0.1 :: ::1 fd00::1 fe80::1"
    wrapped = "fec0::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::"
    assert not any(map(permits, f"{inside} {wrapped}".split()))
    assert all(map(permits, ["93.184.216.34", "2606:2800::1", "64:ff9b::93.184.216.34"]))

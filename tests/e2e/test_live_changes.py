"""An operator changes the fleet, the settings and the routers themselves, and no request is lost."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, Router, free_port, wait_until
from tests.support.dialects import hear, question
from tests.support.models import TINY_TEMPLATE, tiny_model

HELLO = question("chat", "hello", stream=False)


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tiny_model(tmp_path / "model")) as cluster:
        yield cluster


def served_by(router, asked=HELLO):
    answer = router.post(*asked)
    assert answer.status == 200, answer.body
    return answer.headers["x-warmroute-worker"]


def test_workers_are_added_drained_and_removed_through_admin(cluster):
    first, second = cluster.add_workers(2)
    router = cluster.add_router(workers=[first])
    unbroken = hear("chat", router.post(*HELLO).body)
    assert router.post("/admin/workers", {"url": second.url}).status == 200
    router.wait_for([second])
    router.post("/admin/workers/drain", {"url": first.url})
    assert {served_by(router) for _ in range(5)} == {second.url}

    second.faults(hang=True)
    with ThreadPoolExecutor(1) as thread:
        open_request = thread.submit(router.post, *HELLO)
        wait_until(second.open_requests)
        router.request("DELETE", "/admin/workers", {"url": second.url})
        assert (router.workers()[second.url]["inflight"], router.get("/ready").status) == (1, 503)
        second.faults()
        assert hear("chat", open_request.result().body) == unbroken
    wait_until(lambda: list(router.workers()) == [first.url])
    router.post("/admin/workers/undrain", {"url": first.url})
    assert served_by(router) == first.url
    assert router.post("/admin/workers", {"url": "gpu1"}).status == 400
    assert router.post("/admin/workers/drain", {"url": second.url}).status == 404


def test_a_reload_follows_the_file_and_a_bad_one_changes_nothing(cluster):
    first, second, added = cluster.add_workers(3)
    other = cluster.add_worker(render={"served_model_name": "other"})
    file, port = cluster.folder / "warmroute.toml", free_port()

    def write(**models):
        tables = [
            f'[[models]]\nmodel = "{cluster.settings.model}"\n'
            f'served_model_name = "{name}"\nworker = ["{url}"]\n'
            for name, url in models.items()
        ]
        file.write_text(f"port = {port}\nprobe_interval_s = 0.1\n" + "".join(tables))

    write(sim=first.url)
    router = Router(port, cluster.run("serve", f"--config={file}"))
    router.wait_for([first])
    router.post("/admin/workers", {"url": added.url})
    write(sim=second.url, other=other.url)
    router.process.popen.send_signal(signal.SIGHUP)
    router.wait_for([second, added, other])
    assert first.url not in router.workers()
    assert served_by(router, question("chat", "hello", stream=False, model="other")) == other.url

    good = file.read_text()
    for bad, key in ((good + "wrokers = 1", "wrokers"), (good.replace(other.url, "gpu1"), "worker")):
        file.write_text(bad.replace(second.url, first.url))
        answer = router.post("/admin/reload")
        assert answer.status == 400 and key in answer.json()["error"]["message"]
        assert set(router.workers()) == {second.url, added.url, other.url}
    write(sim=second.url)
    assert router.post("/admin/reload").status == 200
    assert router.post(*question("chat", "hello", stream=False, model="other")).status == 404


def test_sigterm_lets_open_requests_end_and_tells_those_that_outlast_it(cluster):
    brief, endless = cluster.add_workers(2)
    router = cluster.add_router("--policy=round_robin", "--drain-timeout-s=2", "--keep-alive-interval-s=0.1")
    asked = question("messages", "hello", stream=True)
    unbroken = hear("messages", router.post(*asked).body)
    for worker in (brief, endless):
        worker.faults(hang=True)
    responses = [router.open("POST", *asked) for _ in range(2)]
    responses.sort(key=lambda response: response.headers["x-warmroute-worker"] == endless.url)
    router.process.popen.terminate()
    wait_until(lambda: "draining" in router.process.output())
    brief.faults()
    assert hear("messages", responses[0].read()) == unbroken
    with pytest.raises(ConnectionError):
        router.get("/ready")
    assert hear("messages", responses[1].read()).endings == ["error"]
    assert router.process.popen.wait(30) == 0


class Clients:
    """Steady streams through a load balancer that sends each request to a router that is ready."""

    def __init__(self, *routers):
        self.routers = list(routers)
        self.served = []  # (render_version, worker, what was heard)
        self._stop = threading.Event()
        self._threads = ThreadPoolExecutor(3)
        self._runs = [self._threads.submit(self._run, client) for client in range(3)]

    def wait_for(self, router_version, worker):
        count = len(self.served)
        wait_until(lambda: any(each[:2] == (router_version, worker.url) for each in self.served[count:]))

    def finish(self):
        self._stop.set()
        for run in self._runs:
            run.result()
        self._threads.shutdown()

    def _run(self, client):
        for number in itertools.takewhile(lambda _: not self._stop.is_set(), range(2000)):
            router = self.routers[number % len(self.routers)]
            answer = router.post(*question("chat", f"{client} {number}", stream=True))
            marks = [answer.headers[f"x-warmroute-{name}"] for name in ("render-version", "worker")]
            self.served.append((*marks, hear("chat", answer.body)))


def test_a_rolling_change_of_render_version_loses_no_request(cluster):
    """The procedure in docs/operations.md, step by step."""
    changed = {
        "chat_template": TINY_TEMPLATE.replace(
            "<|im_start|>' + message.role", "<|im_start|> ' + message.role"
        )
    }
    olds = cluster.add_workers(3, time_scale=0.1)
    old_router = cluster.add_router("--probe-interval-s=0.05")
    new_router = cluster.add_router("--probe-interval-s=0.05", render=changed, wait=False)
    new_router.wait_for(olds, "mismatch")
    old_version = old_router.workers()[olds[0].url]["render_version"]
    refusal = new_router.post(*HELLO)
    assert refusal.status == 503 and old_version in refusal.json()["error"]["message"]

    def replace(worker):
        worker.kill()
        fresh = cluster.add_worker(port=worker.port, render=changed, time_scale=0.1)
        new_router.wait_for([fresh])
        return new_router.workers()[fresh.url]["render_version"]

    clients = Clients(old_router)
    try:
        clients.wait_for(old_version, olds[0])
        new_version = replace(olds[0])
        assert new_version in refusal.json()["error"]["message"]
        clients.routers.append(new_router)
        clients.wait_for(new_version, olds[0])
        replace(olds[1])
        clients.wait_for(new_version, olds[1])
        old_router.wait_for(olds[:2], "mismatch")
        clients.routers[:] = [new_router, new_router]
        clients.wait_for(new_version, olds[0])
        assert old_router.process.terminate() == 0
        replace(olds[2])
        clients.wait_for(new_version, olds[2])
    finally:
        clients.finish()
    assert {(*heard.endings, heard.usage[1]) for _, _, heard in clients.served} == {("finished", 65)}


def test_a_worker_replaced_between_two_probes_refuses_and_the_request_goes_elsewhere(cluster):
    replaced, kept = cluster.add_workers(2)
    router = cluster.add_router("--probe-interval-s=600", "--policy=round_robin")
    replaced.kill()
    cluster.add_worker(port=replaced.port, render={"control_tokens_in_content": "tokens"})
    assert {served_by(router) for _ in range(4)} == {kept.url}
    wait_until(lambda: "its render_version is" in router.workers()[replaced.url]["reason"])
    assert router.workers()[replaced.url]["state"] == "mismatch"

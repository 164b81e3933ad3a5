"""No reload, signal or broken file turns authentication off."""

import os
import signal

import psutil
import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.support.redis import RedisServer

TENANT = '[[tenants]]\nname = "red"\nkeys = ["red"]\n'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        yield cluster


def statuses(router):
    """Of the API without a key and with one, and of /admin without one."""
    asked = (("/v1/models", {}), ("/v1/models", {"x-api-key": "red"}), ("/admin/status", {}))
    return [router.get(*each).status for each in asked]


def reload(router, result, times=1):
    before = router.metric("warmroute_reloads_total", result=result)
    os.kill(router.process.pid, signal.SIGHUP)
    wait_until(lambda: router.metric("warmroute_reloads_total", result=result) == before + times)


def test_a_broken_file_is_refused_and_a_tenant_with_no_keys_is_shut_out(cluster, tmp_path):
    (file := tmp_path / "warmroute.toml").write_text(TENANT)
    router = cluster.add_router("--config", file, wait=False)
    nested = "api_key = " + "[" * 5000
    for text in ("", "# " + TENANT[:11], TENANT[:12], "allow_unauthenticated = true", "\0" * 9, nested):
        file.write_text(text)
        reload(router, "refused")
        assert statuses(router) == [401, 200, 403]
    file.unlink()
    reload(router, "refused")
    assert "would open /admin and the API" in router.process.output()
    file.write_text(TENANT.replace('["red"]', "[]"))
    reload(router, "ok")
    assert statuses(router) == [401, 401, 403]


def test_processes_that_read_different_files_all_shut(cluster, tmp_path):
    (file := tmp_path / "warmroute.toml").write_text("")
    with RedisServer() as redis:
        flags = ["--config", file, "--processes=2", "--redis", redis.url]
        router = cluster.add_router(*flags, environment={"TMPDIR": str(cluster.folder)})
        wait_until(lambda: router.process.output().count("listening on") == 2)
        first, second = psutil.Process(router.process.pid).children()
        file.write_text(TENANT)
        first.send_signal(signal.SIGHUP)  # as if the other had found the file half written
        wait_until(lambda: "configuration reloaded" in router.process.output())
        file.write_text("")
        reload(router, "refused", times=2)
        first.kill()
        wait_until(lambda: router.process.output().count("listening on") == 3)
        second.kill()
        assert statuses(router) == [401, 200, 403]
        router.process.terminate()

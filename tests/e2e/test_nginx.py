"""Responses over a WebSocket, behind a real nginx."""

import shutil
import time

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.e2e.test_responses import open_socket, turn
from tests.support.cluster import Cluster, Process, Server, free_port
from tests.support.models import tiny_model
from tests.support.shared import missing

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx") or missing("nginx is not installed")
CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {router}; proxy_read_timeout 2s; {settings} }}
    }}
}}
"""
UPGRADES = (
    "proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;"
)


@pytest.fixture
def behind_nginx(tmp_path, request):
    def start(keep_alive_interval_s, settings):
        router, port = cluster.add_router(f"--keep-alive-interval-s={keep_alive_interval_s}"), free_port()
        (tmp_path / "nginx.conf").write_text(CONFIG.format(port=port, router=router.url, settings=settings))
        command = [NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
        process, nginx = Process(command, tmp_path / "nginx.log"), Server(f"http://127.0.0.1:{port}")
        request.addfinalizer(process.kill)
        process.wait_until(lambda: nginx.get("/ready").status == 200)
        return nginx

    with Cluster(tiny_model(tmp_path)) as cluster:
        cluster.add_worker()
        yield start


def second_turn_after_a_pause(nginx):
    with open_socket(nginx) as socket:
        first = turn(socket, input="Hi")
        time.sleep(3)
        return turn(socket, input="And?", previous_response_id=first["id"])


def test_pings_keep_an_idle_socket_and_its_response(behind_nginx):
    assert second_turn_after_a_pause(behind_nginx(0.4, UPGRADES))["status"] == "completed"


def test_nginx_drops_a_socket_whose_pings_are_too_rare(behind_nginx):
    with pytest.raises(ConnectionClosed):
        second_turn_after_a_pause(behind_nginx(60, UPGRADES))


def test_a_handshake_that_nginx_has_stripped_gets_426(behind_nginx):
    with pytest.raises(InvalidStatus, match="426"):
        open_socket(behind_nginx(15, ""))

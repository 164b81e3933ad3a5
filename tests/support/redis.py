"""A real redis-server on loopback, which a test can freeze, empty, kill and start again."""

import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import redis

from tests.support.shared import missing


class RedisServer:
    """Use it as a context manager. It skips the test where there is no redis-server."""

    def __init__(self, *, password=None, tls=False, flags=()):
        if shutil.which("redis-server") is None:
            missing("redis-server is not installed, so replicas and --processes were NOT tested")
        self._folder = tempfile.TemporaryDirectory(prefix="redis-")
        self._process = None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        credentials = f":{quote(password, safe='')}@" if password else ""
        self._flags = ["--requirepass", password, *flags] if password else [*flags]
        if tls:
            self._flags += self._tls_flags()
            self.url = f"rediss://{credentials}127.0.0.1:{self.port}?ssl_ca_certs={self._path('ca.pem')}"
        else:
            self._flags += ["--port", str(self.port)]
            self.url = f"redis://{credentials}127.0.0.1:{self.port}"
        self.unix_url = f"unix://{credentials}{self._path('redis.sock')}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def client(self):
        return redis.Redis.from_url(self.unix_url, socket_timeout=10, protocol=2)

    def start(self):
        """Starts it empty, on the same port each time."""
        command = ["redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", self._folder.name]
        command += ["--unixsocket", self._path("redis.sock"), "--logfile", self._path("log"), *self._flags]
        Path(self._path("redis.sock")).unlink(missing_ok=True)
        self._process = subprocess.Popen(command)
        deadline = time.monotonic() + 30
        while not Path(self._path("redis.sock")).exists():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"redis-server did not start:\n{Path(self._path('log')).read_text()}")
            time.sleep(0.01)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def empty(self):
        with self.client() as client:
            client.flushall()

    def _path(self, name):
        return str(Path(self._folder.name, name))

    def _tls_flags(self):
        import trustme

        authority = trustme.CA()
        authority.cert_pem.write_to_path(self._path("ca.pem"))
        server_pem = self._path("server.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server_pem)
        files = ["--tls-cert-file", server_pem, "--tls-key-file", server_pem]
        return ["--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no", *files]

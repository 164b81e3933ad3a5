"""A real PostgreSQL on loopback, which a test can freeze, stop and start again."""

import contextlib
import glob
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from tests.support.cluster import free_port, wait_until
from tests.support.shared import missing

PASSWORD = "secret-pass"


class PostgresServer:
    """Use it as a context manager. It skips the test where PostgreSQL is not installed."""

    def __init__(self):
        # Debian keeps the server's programs off the PATH.
        initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
        if initdb is None:
            missing("PostgreSQL is not installed, so --database postgresql:// was NOT tested")
        self._programs = Path(initdb).resolve().parent
        self._user = "nobody" if os.geteuid() == 0 else None  # it does not run as root
        self.port = free_port()

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        flags = ["--username=warmroute", "--pwfile=password", "--auth=password", "--no-sync", "--no-locale"]
        assert self._run("initdb", *flags, "data").wait() == 0, self._log()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def url(self, name):
        return f"postgresql://warmroute:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        settings = [
            "listen_addresses=127.0.0.1",
            f"port={self.port}",
            "unix_socket_directories=",
            "fsync=off",
        ]
        self._process = self._run("postgres", "-D", "data", *(f"--{setting}" for setting in settings))

        def answers():
            assert self._process.poll() is None, self._log()
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url("postgres")):
                return True

        wait_until(answers, describe=self._log)

    def stop(self):
        if self._process.poll() is None:
            self._signal_all(signal.SIGCONT)
            self._process.send_signal(signal.SIGINT)
            self._process.wait(60)

    @contextlib.contextmanager
    def frozen(self):
        self._signal_all(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal_all(signal.SIGCONT)

    @contextlib.contextmanager
    def pooled(self, url):
        """The same database through a real PgBouncer, where all transactions share one connection."""
        if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
            missing("PgBouncer is not installed, so a pooler was NOT tested")
        port = free_port()
        (self._folder / "users").write_text(f'"warmroute" "{PASSWORD}"\n')
        (self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        process = self._run(program, "pgbouncer.ini")
        try:
            wait_until(lambda: f"listening on 127.0.0.1:{port}" in self._log(), describe=self._log)
            yield url.replace(f":{self.port}/", f":{port}/")
        finally:
            process.kill()
            process.wait()

    def _signal_all(self, number):
        self._process.send_signal(number)
        for child in psutil.Process(self._process.pid).children():  # each has a session of its own
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    def _run(self, program, *arguments):
        with (self._folder / "log").open("ab") as log:
            command = [self._programs / program, *arguments]
            return subprocess.Popen(command, cwd=self._folder, user=self._user, stdout=log, stderr=log)

    def _log(self):
        return (self._folder / "log").read_text()

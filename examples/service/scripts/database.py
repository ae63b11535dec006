#!/usr/bin/env python3
"""Runs a seeded PostgreSQL on loopback, in a temporary directory, until Ctrl-C."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The superuser comes in only through the socket in the private directory.
ACCESS = "local all postgres trust\nhost postgres shop 127.0.0.1/32 trust\n"
PAGE_QUERY = re.compile(r"^([\d.]+) LOG:  execute \w+: SELECT .* FROM product_pages", re.MULTILINE)
START_SECONDS = 30


class Database:
    def __init__(self, home: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self.url = f"postgres://shop@127.0.0.1:{self.port}/postgres"
        self.log = home / "log"
        self._home = home
        self._programs = Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip())
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        self._server: subprocess.Popen[bytes] | None = None
        self._as_superuser = ["-h", str(home), "-p", str(self.port), "-U", "postgres"]

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [self._programs / program, *arguments],
                cwd=self._home,
                # No PGHOST or PGDATABASE of the user's, and a log in English.
                env={"LC_ALL": "C"},
                stdout=log,
                stderr=log,
                user=self._user,
                group=self._user,
                extra_groups=[] if self._user else None,
            )

    def _run(self, program: str, *arguments: str) -> None:
        if self._spawn(program, *arguments).wait() != 0:
            raise RuntimeError(f"{program} failed:\n{self.log.read_text()[-2000:]}")

    def create(self) -> None:
        if self._user:
            shutil.chown(self._home, self._user)
        self._run("initdb", "-D", "data", "-U", "postgres", "-E", "UTF8", "--no-sync")
        (self._home / "data/pg_hba.conf").write_text(ACCESS)
        self.start()
        schema = shutil.copyfile(Path(__file__).with_name("schema.sql"), self._home / "schema.sql")
        schema.chmod(0o644)
        self._run("psql", *self._as_superuser, "-X", "-v", "ON_ERROR_STOP=1", "-f", str(schema))

    def start(self) -> None:
        self._server = self._spawn(
            "postgres",
            *("-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", str(self._home)),
            *("--fsync=off", "--log_statement=all", "--log_line_prefix=%n "),
        )
        deadline = time.monotonic() + START_SECONDS
        while self._spawn("pg_isready", "-q", *self._as_superuser).wait() != 0:
            if self._server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL did not start:\n{self.log.read_text()[-2000:]}")
            time.sleep(0.02)

    def stop(self) -> None:
        """A fast shutdown, which cuts every connection."""
        if self._server:
            self._server.send_signal(signal.SIGINT)
            self._server.wait()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps new connections waiting."""
        assert self._server
        self._server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._server.send_signal(signal.SIGCONT)

    def query_times(self) -> list[float]:
        """When PostgreSQL began each query for a page, by its own log, in Unix time."""
        return [float(at) for at in PAGE_QUERY.findall(self.log.read_text())]


@contextmanager
def temporary_database() -> Iterator[Database]:
    # Makes `kill` unwind, so that no server or directory is left behind.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="herdless-service-") as home:
        database = Database(Path(home))
        try:
            database.create()
            yield database
        finally:
            database.stop()


def main() -> None:
    with suppress(KeyboardInterrupt), temporary_database() as database:
        print(f"PostgreSQL is up, and logs each query to {database.log}")
        print("Ctrl-C stops and deletes it. In another terminal, run:\n")
        print(f"    cargo run -p herdless-service -- --database {database.url}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()

"""Takes the service through a cold start, an expiry and a database restart, under wrk."""

import json
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from database import Database

ROOT = Path(__file__).resolve().parents[3]
CONNECTIONS = 100
PRODUCTS = 10
MODES = {"off": "no cache", "look-aside": "look-aside", "herdless": "herdless"}


@dataclass
class Phase:
    name: str
    # Unix times, as in PostgreSQL's log.
    began: float
    ended: float
    queries: list[float]
    requests: int
    failed: int
    p99_ms: float


@dataclass
class Run:
    mode: str
    phases: list[Phase]
    outage: tuple[float, float]


def build(profile: str) -> Path:
    """Returns the service's executable."""
    command = ["cargo", "build", "-p", "herdless-service", "--profile", profile]
    messages = subprocess.check_output(
        [*command, "--message-format=json-render-diagnostics"], cwd=ROOT, text=True
    )
    built = (json.loads(line).get("executable") for line in messages.splitlines())
    return Path(next(filter(None, built)))


@contextmanager
def serving(service: Path, database: Database, mode: str, ttl: int) -> Iterator[str]:
    """Yields the URL of a new service."""
    with running(service, database, "--cache", mode, "--ttl", str(ttl)) as (url, _):
        yield url


@contextmanager
def running(
    service: Path, database: Database, *options: str
) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Yields the URL and the process of a new service."""
    log = database.log.with_name("service.log")
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [service, "--database", database.url, "--listen", "127.0.0.1:0", *options],
            # No RUST_BACKTRACE, which would slow every failure.
            env={},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):
        try:
            assert process.stdout
            greeting = process.stdout.readline()
            if not greeting:
                raise RuntimeError(f"the service did not start:\n{log.read_text()}")
            yield greeting.split()[-1], process
        finally:
            process.kill()


def under_load(name: str, url: str, meanwhile: Callable[[], None]) -> Phase:
    script = Path(__file__).with_name("herd.lua")
    options = ["-t", "1", "-c", str(CONNECTIONS), "-d", "5m", "--timeout", "10s", "-s", str(script)]
    began = time.time()
    command = ["wrk", *options, url, "--", str(PRODUCTS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
        try:
            meanwhile()
        finally:
            wrk.send_signal(signal.SIGINT)
        report = wrk.communicate()[0]
    if wrk.returncode != 0:
        raise RuntimeError(f"wrk ended with status {wrk.returncode}:\n{report}")
    return Phase(name, began, time.time(), [], **json.loads(report.splitlines()[-1]))


def run(service: Path, database: Database, mode: str, ttl: int) -> Run:
    """Values expire in the middle of the second phase, and again while the database is down."""
    outage: list[float] = []

    def restart() -> None:
        time.sleep(ttl / 8)
        outage.append(time.time())
        database.stop()
        time.sleep(ttl * 3 / 4)
        database.start()
        outage.append(time.time())
        # Longer than the service's longest backoff, and shorter than a TTL.
        time.sleep(ttl * 3 / 4)

    with serving(service, database, mode, ttl) as url:
        phases = [
            under_load("cold start", url, lambda: time.sleep(ttl / 2)),
            under_load("expiry", url, lambda: time.sleep(ttl)),
            under_load("database restart", url, restart),
        ]
    times = database.query_times()
    for phase in phases:
        phase.queries = [at for at in times if phase.began <= at < phase.ended]
    return Run(mode, phases, (outage[0], outage[1]))


def table(runs: list[Run]) -> str:
    """The figures, in Markdown."""
    lines = [
        "| Phase | Cache | Queries in PostgreSQL | Requests | Failed | p99, ms |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for phases in zip(*(each.phases for each in runs)):
        for each, phase in zip(runs, phases):
            lines.append(
                f"| {phase.name} | {MODES[each.mode]} | {len(phase.queries):,} "
                f"| {phase.requests:,} | {phase.failed:,} | {phase.p99_ms:.1f} |"
            )
    return "\n".join(lines)

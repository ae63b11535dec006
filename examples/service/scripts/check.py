#!/usr/bin/env python3
"""Checks a debug build's routes, and its query counts in a short form of the measurement."""

import json
import math
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import urlsplit

import scenario
from database import Database, temporary_database
from scenario import CONNECTIONS, PRODUCTS

ALL_PRODUCTS = 100
TTL = 2
# Jitter may take a tenth off.
SHORTEST_TTL = TTL * 0.9


class Reply(NamedTuple):
    code: int
    cache_status: str | None
    body: str


def ask(url: str, path: str, put: str | None = None) -> Reply:
    connection = HTTPConnection(urlsplit(url).netloc, timeout=10)
    try:
        if put is None:
            connection.request("GET", path)
        else:
            connection.request("PUT", path, put.encode())
        reply = connection.getresponse()
        return Reply(reply.status, reply.getheader("Cache-Status"), reply.read().decode())
    finally:
        connection.close()


class Service(unittest.TestCase):
    service: Path
    database: Database

    @classmethod
    def setUpClass(cls) -> None:
        cls.service = scenario.build("dev")
        cls.database = cls.enterClassContext(temporary_database())

    def serve(self, ttl: int = 600) -> str:
        return self.enterContext(scenario.serving(self.service, self.database, "herdless", ttl))

    def test_a_write_invalidates(self) -> None:
        url, name = self.serve(), "Café'; DROP TABLE products; --"
        self.assertEqual(ask(url, "/products/50")[:2], (200, "herdless; fwd=miss"))
        self.assertEqual(ask(url, "/products/50")[:2], (200, "herdless; hit"))
        self.assertEqual(ask(url, "/products/50/name", put=name).code, 204)
        renamed = ask(url, "/products/50")
        self.assertEqual(renamed.cache_status, "herdless; fwd=miss")
        self.assertEqual(json.loads(renamed.body)["name"], name)

    def test_bad_requests_are_refused(self) -> None:
        url = self.serve()
        self.assertEqual(ask(url, "/products/0").code, 404)
        self.assertEqual(ask(url, "/products/0/name", put="Nothing").code, 404)
        self.assertEqual(ask(url, "/products/one").code, 400)
        for name in ("", "x" * 201, "a\0b"):
            self.assertEqual(ask(url, "/products/1/name", put=name).code, 400)

    def test_waiters_are_told_that_they_were_collapsed(self) -> None:
        url = self.serve()
        with ThreadPoolExecutor(3) as pool:
            with self.database.paused():
                replies = [pool.submit(ask, url, "/products/1") for _ in range(3)]
                self.await_metric(url, 'herdless_coalesced_total{cache="pages"} 2')
            self.assertCountEqual(
                [reply.result().cache_status for reply in replies],
                ["herdless; fwd=miss"] + ["herdless; fwd=miss; collapsed"] * 2,
            )

    def test_an_outage_serves_what_is_cached_and_is_counted(self) -> None:
        url = self.serve(ttl=0)
        page = ask(url, "/products/1").body
        self.database.stop()
        self.addCleanup(self.database.start)
        self.assertEqual(ask(url, "/products/1/name", put="Lost").code, 503)
        self.assertEqual(ask(url, "/products/1"), (200, "herdless; hit; detail=stale", page))
        self.assertEqual(ask(url, "/products/2").code, 503)
        self.await_metric(url, 'herdless_refresh_failures_total{cache="pages"} 1')

    def test_sigterm_shuts_it_down_cleanly(self) -> None:
        url, process = self.enterContext(scenario.running(self.service, self.database))
        ask(url, "/products/1")
        process.terminate()
        self.assertEqual(process.communicate(timeout=30)[0], "stopped after 1 loads\n")
        self.assertEqual(process.returncode, 0)

    def queries_in_a_run(self, *options: str) -> int:
        """Starts the service, asks for every product twice, and stops it."""
        before = len(self.database.query_times())
        with scenario.running(self.service, self.database, *options) as (url, process):
            for id in [*range(1, ALL_PRODUCTS + 1)] * 2:
                self.assertEqual(json.loads(ask(url, f"/products/{id}").body)["id"], id)
            process.terminate()
            self.assertEqual(process.wait(timeout=30), 0)
        return len(self.database.query_times()) - before

    def test_a_snapshot_spares_the_queries_of_a_restart(self) -> None:
        file = Path(self.enterContext(TemporaryDirectory())) / "pages"
        runs = [self.queries_in_a_run("--snapshot", str(file)) for _ in range(2)]
        self.assertEqual(runs, [ALL_PRODUCTS, 0])
        file.write_bytes(file.read_bytes()[:100])
        self.assertEqual(self.queries_in_a_run("--snapshot", str(file)), ALL_PRODUCTS)

    def test_renames_can_be_limited(self) -> None:
        limited = scenario.running(self.service, self.database, "--renames-per-minute", "1")
        url, _ = self.enterContext(limited)
        codes = [ask(url, f"/products/{id}/name", put="Kettle").code for id in (51, 51, 52)]
        self.assertEqual(codes, [204, 429, 204])

    def await_metric(self, url: str, line: str) -> None:
        deadline = time.monotonic() + 10
        while line not in (lines := ask(url, "/metrics").body.splitlines()):
            self.assertLess(time.monotonic(), deadline, f"no {line} in {lines}")
            time.sleep(0.02)

    def test_without_the_cache_every_request_is_a_query(self) -> None:
        run = scenario.run(self.service, self.database, "off", TTL)
        print(f"\n{scenario.table([run])}")
        cold, expiry, restart = run.phases
        for phase in (cold, expiry):
            self.assertEqual(phase.failed, 0)
            self.assertGreater(len(phase.queries), 5 * PRODUCTS)
            # wrk does not count the requests that are under way when it stops.
            self.assertAlmostEqual(len(phase.queries), phase.requests, delta=CONNECTIONS)
        self.assertGreater(restart.failed, 0)

    def test_with_the_cache_a_product_is_one_query_a_ttl(self) -> None:
        run = scenario.run(self.service, self.database, "herdless", TTL)
        print(f"\n{scenario.table([run])}")
        for phase in run.phases:
            # One, two and two rounds of loads at most, unless a busy machine stretches a phase.
            most = PRODUCTS * math.ceil((phase.ended - phase.began) / SHORTEST_TTL)
            self.assertIn(len(phase.queries), range(PRODUCTS, most + 1), phase.name)
            self.assertEqual(phase.failed, 0, phase.name)
            self.assertGreater(phase.requests, 20 * len(phase.queries), phase.name)
        reloads = [at for at in run.phases[-1].queries if at > run.outage[0]]
        self.assertGreaterEqual(len(reloads), PRODUCTS, "each product reloads after the outage")


if __name__ == "__main__":
    unittest.main(verbosity=2)

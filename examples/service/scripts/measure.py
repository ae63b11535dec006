#!/usr/bin/env python3
"""Measures a release build, and rewrites the table and the chart of docs/service.md."""

import os
import re
import subprocess
from pathlib import Path

import chart
import scenario
from database import temporary_database

TTL = 4
PAGE = scenario.ROOT / "docs/service.md"
BEGIN, END = "<!-- measured -->\n", "<!-- end of measured -->\n"


def setting() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    postgres = subprocess.check_output(["pg_config", "--version"], text=True).split()[1]
    rust = subprocess.check_output(["rustc", "--version"], text=True).split()[1]
    return (
        f"One run of each, with wrk, the service and PostgreSQL {postgres} sharing "
        f"{len(os.sched_getaffinity(0))} cores\n"
        f"({processor[1] if processor else os.uname().machine}). Rust {rust}, release build."
    )


def main() -> None:
    before, _, rest = PAGE.read_text().partition(BEGIN)
    after = rest[rest.index(END) :]
    service = scenario.build("release")
    with temporary_database() as database:
        runs = [scenario.run(service, database, mode, TTL) for mode in scenario.MODES]
    figures = f"{scenario.table(runs)}\n\n{setting()}\n"
    print(figures)
    PAGE.write_text(before + BEGIN + figures + after)
    PAGE.with_suffix(".svg").write_text(chart.draw(runs))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Compares hits through the layer with a bare axum handler that returns the same body. Needs wrk.

usage: bench.py [SERVER]   where SERVER is the `hits` example, if it is already built
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, build_opener

PAIRS: int = 15
ROOT: Path = Path(__file__).resolve().parents[3]
RUN: list[str] = "cargo run --quiet --release -p herdless-tower --example hits".split()


def rate(url: str) -> float:
    report = subprocess.check_output(["wrk", "-t1", "-c64", "-d1s", url], text=True)
    found = re.search(r"Requests/sec:\s*([\d.]+)", report)
    if not found or "Non-2xx" in report or "Socket errors" in report:
        sys.exit(f"wrk met errors:\n{report}")
    return float(found[1])


def measure(base: str) -> None:
    fetch = build_opener(ProxyHandler({})).open
    bare, _, hit = (fetch(f"{base}/{path}") for path in ["bare", "layer", "layer"])
    if hit.headers["cache-status"] != "herdless; hit" or hit.read() != bare.read():
        sys.exit("the layer did not answer with the handler's bytes from its cache")

    pairs: list[dict[str, float]] = []
    for pair in range(PAIRS):
        order = ["bare", "layer"] if pair % 2 else ["layer", "bare"]
        pairs.append({path: rate(f"{base}/{path}") for path in order})
    for path in ["bare", "layer"]:
        print(f"{path}: {median(pair[path] for pair in pairs):,.0f} requests a second")
    ratios = sorted(pair["layer"] / pair["bare"] for pair in pairs)
    print(f"layer / bare: {median(ratios):.2f} ({PAIRS} pairs, {ratios[0]:.2f} to {ratios[-1]:.2f})")


def main() -> None:
    if not shutil.which("wrk"):
        sys.exit("wrk is not installed")
    with subprocess.Popen(sys.argv[1:] or RUN, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            greeting = server.stdout.readline() if server.stdout else ""
            measure(greeting.split()[-1] if greeting else sys.exit("the server did not start"))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()

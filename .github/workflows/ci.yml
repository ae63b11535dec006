name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          # The compatibility checks build the released commit.
          fetch-depth: 0
      - name: Install Rust, and nightly for fuzzing under AddressSanitizer
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt,rust-src
          rustup toolchain install nightly --profile minimal
          rustup default 1.95
      - run: bash .ci/run

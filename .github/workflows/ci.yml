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

  native:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal
      - run: cargo +1.95 test --no-fail-fast --features internals,tokio,snapshot
      - name: Race real threads in optimised code
        run: cargo +1.95 test --release --features internals --test stress

  other-targets:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: |
          rustup toolchain install 1.95 --profile minimal --component rust-src
          rustup default 1.95
      - run: .ci/platforms wasm armv7
      - run: .ci/sanitize quick

  miri:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      # The cache's background threads outlive the tests, and read the real clock.
      MIRIFLAGS: -Zmiri-disable-isolation -Zmiri-ignore-leaks
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install nightly --profile minimal --component miri,rust-src
      - run: cargo +nightly miri test --lib raw
      - run: cargo +nightly miri test --test cache entries::reads_and_writes

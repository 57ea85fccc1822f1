# Runs every check that needs no GPU. The last lines of .ci/run list what it had to leave out.
name: ci

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    # .ci/run installs Debian's Chromium as root, and the Dockerfile builds in this image too.
    container:
      image: rust:1.95-trixie
      # The tests leave orphans, which something has to reap.
      options: --init
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Python and the linters
        run: |
          apt-get update -qq && apt-get install -qqy --no-install-recommends python3-venv python3-dev
          rustup component add clippy rustfmt
          rustup target add aarch64-unknown-linux-gnu
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
        env:
          SKIP_ENGINES: "1"

  # A runner's disk does not hold the environments of all the engines, so each has a job.
  engines:
    runs-on: ubuntu-24.04
    container:
      image: rust:1.95-trixie
      options: --init
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        environment: [vllm-oldest, vllm-newest, sglang-oldest, sglang-newest]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: apt-get update -qq && apt-get install -qqy --no-install-recommends python3-venv python3-dev
      - run: .ci/engines ${{ matrix.environment }}

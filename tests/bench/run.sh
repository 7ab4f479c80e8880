#!/usr/bin/env bash
# Usage: run.sh [TOPIC...]
# Builds the baseline, if a topic boots it, and runs the benchmarks. docs/benchmarks.md has the settings.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"

cd "$ROOT"
program=$(cargo build --locked --package bench --message-format json-render-diagnostics | executables)
needs=$("$program" --check "$@")
[ "$needs" != stock ] || tests/bench/stock/build.sh
# Stock Xen cannot be kept off the first CPU, so it runs soundly only with one.
export XOAR_LAB_CPUS=1 BENCH_QEMU=${XOAR_QEMU:-qemu-system-x86_64} XOAR_QEMU=$ROOT/tests/bench/qemu.sh
exec "$program" "$@"

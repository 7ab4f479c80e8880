#!/usr/bin/env bash
# Usage: fuzz.sh [TARGET...]
# Runs libFuzzer on each target of tests/fuzz, or on those named, for FUZZ_SECONDS each (60).
# It needs stable Rust and g++. The corpora, logs and failing inputs stay in out/fuzz.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

cd "$ROOT"
flags=(--cfg fuzzing -C passes=sancov-module -C llvm-args=-sanitizer-coverage-level=4)
for option in inline-8bit-counters pc-table trace-compares; do
    flags+=(-C "llvm-args=-sanitizer-coverage-$option")
done
# With --target the flags spare build scripts and macros.
fuzzer=$(
    RUSTFLAGS=${flags[*]} cargo build --locked --package fuzz --profile fuzz \
        --target x86_64-unknown-linux-gnu --message-format json-render-diagnostics | executables
)
[ $# != 0 ] || mapfile -t all < <(FUZZ_TARGET='' "$fuzzer")

status=0
for target in "${@:-${all[@]}}"; do
    folder=out/fuzz/$target
    mkdir -p "$folder/corpus"
    # The parsers' own messages would swamp the log.
    options=(-max_len=8192 -max_total_time="${FUZZ_SECONDS:-60}" -timeout=60 -close_fd_mask=2)
    if FUZZ_TARGET=$target FUZZ_CORPUS=$folder/corpus \
        "$fuzzer" "${options[@]}" -artifact_prefix="$folder/" "$folder/corpus" >"$folder/log" 2>&1; then
        say "$target: $(tail -n 1 "$folder/log")"
    else
        tail -n 20 "$folder/log" >&2
        say "$target failed; 'cargo run --package fuzz -- $target FILE' shows why"
        status=1
    fi
done
exit "$status"

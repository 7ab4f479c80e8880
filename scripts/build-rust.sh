#!/usr/bin/env bash
# Usage: build-rust.sh nanos|linux PACKAGE...
# Builds the packages' programs into out/parts/bin: as nanOS kernels, or as static Linux programs.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

kind=$1
shift
case $kind in
nanos)
    flags=(--cfg nanos -C relocation-model=static -C "link-arg=-T$ROOT/nanos/link.ld"
        -C link-arg=-nostartfiles -C link-arg=-nostdlib -C link-arg=-static)
    ;;
linux) flags=(-C target-feature=+crt-static -C relocation-model=static) ;;
*) die "unknown kind of program '$kind'; use nanos or linux" ;;
esac

cd "$ROOT"
# With --target the flags spare build scripts and macros, which run on this machine.
programs=$(
    CARGO_ENCODED_RUSTFLAGS=$(IFS=$'\x1f' && echo "${flags[*]}") \
        cargo build --release --target x86_64-unknown-linux-gnu --target-dir "target/$kind" \
        --message-format json-render-diagnostics "${@/#/--package=}" |
        executables
)
while read -r program; do
    publish "$program" "$PARTS/bin/$(basename "$program")"
done <<<"$programs"

#!/bin/sh
# QEMU for the benchmarks. Its log, which is off until they count, shows only the addresses in the
# file `counted` of the lab's state folder. That filter cannot be set later.
[ ! -f "${XOAR_HOME:-}/counted" ] || set -- -dfilter "$(cat "$XOAR_HOME/counted")" "$@"
exec "$BENCH_QEMU" "$@"

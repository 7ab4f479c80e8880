#!/usr/bin/env bash
# Runs every system test program, and prints each one's output as it ends.
# A lab with three CPUs needs the machine to itself, so most programs get one CPU and share it.
# shellcheck source=scripts/test-lib.sh
. "$(dirname "$0")/test-lib.sh"

# These find what goes wrong between CPUs.
ALONE='/(demo|microreboots)-[0-9a-f]+$'
LONGEST=(moves toolstack storage network guests hvm audit operator tenants privileges xenstore hardware examples)

run() {
    local name
    name=$(basename "${1%-*}")
    report "$name" "$LOGS/$name.log" with_emulator "$name" "$ROOT/$1" --test-threads=1
}
export -f run

programs=$(test_programs | sed -n 's|^tests/system\t||p' | longest_first "${LONGEST[@]}")
[ -n "$programs" ] || die "found no system tests"

cd "$ROOT/tests/system"
status=0
{ grep -Ev "$ALONE" <<<"$programs" || true; } | XOAR_LAB_CPUS=1 side_by_side "$((JOBS < 3 ? JOBS : 3))" run || status=1
grep -E "$ALONE" <<<"$programs" | side_by_side 1 run || status=1
[ "$status" = 0 ] || die "system tests failed; their hosts' logs are in $LOGS"

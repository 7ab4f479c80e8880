#!/usr/bin/env bash
# Runs every system test program, and prints each one's output as it ends.
# A lab with three CPUs needs the machine to itself, so most programs get one CPU and share it.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

# These find what goes wrong between CPUs.
ALONE='/(demo|microreboots)-[0-9a-f]+$'
# These start first, so that no lab is left running by itself at the end.
LONGEST='/(toolstack|storage|network|guests|hvm|audit|tenants)-[0-9a-f]+$'
# The soak also runs the tests that are marked as slow, with `#[ignore]`.
export SLOW=
if [ "${XOAR_SOAK:-}" = 1 ]; then
    ALONE=.
    SLOW=--include-ignored
fi

run() {
    local name log status=0 start=$SECONDS
    name=$(basename "${1%-*}")
    log=$LOGS/$name.log
    "$1" --test-threads=1 ${SLOW:+"$SLOW"} >"$log" 2>&1 || status=1
    echo "==> $name, in $((SECONDS - start)) s" | cat - "$log"
    return "$status"
}
export -f run

# run_all LABS: runs the programs named on standard input, LABS at a time.
run_all() { xargs --no-run-if-empty --delimiter '\n' --max-args 1 --max-procs "$1" bash -c 'run "$@"' -; }

cd "$ROOT/tests/system"
export LOGS=$ROOT/out/test-logs
mkdir -p "$LOGS"
programs=$(cargo test --locked --no-run --message-format json-render-diagnostics | executables)
[ -n "$programs" ] || die "found no system tests"
programs=$(grep -E "$LONGEST" <<<"$programs" && grep -Ev "$LONGEST" <<<"$programs")

status=0
{ grep -Ev "$ALONE" <<<"$programs" || true; } | XOAR_LAB_CPUS=1 run_all "$((JOBS < 3 ? JOBS : 3))" || status=1
grep -E "$ALONE" <<<"$programs" | run_all 1 || status=1
[ "$status" = 0 ] || die "system tests failed; their hosts' logs are in $LOGS"

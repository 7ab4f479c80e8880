#!/usr/bin/env bash
# Usage: soak.sh [PART...]
# Runs the named parts of the soak, or all that have not yet passed on this source, and adds up what
# those that have passed have counted. docs/soak.md describes the parts.
# shellcheck source=scripts/test-lib.sh
. "$(dirname "$0")/test-lib.sh"

ROUNDS=${XOAR_SOAK_ROUNDS:-4}
# These need three CPUs, or both of a small machine's cores.
ALONE='^(demo|microreboots|queues|fleet-demo)$'
[ "${XOAR_LAB_CPUS:-}" = 1 ] || ALONE=.
# These would take too long as one part, so each of their modules is one.
SPLIT='moves|storage'
export XOAR_SOAK=1 PROGRAMS PASSED

# The manual is left out, so that writing a figure into it does not undo a part.
source_key() {
    cd "$ROOT"
    git ls-files -z --cached --others --exclude-standard -- ':!*.md' |
        while read -r -d '' file; do [ ! -f "$file" ] || printf '%s\0' "$file"; done |
        sort -z | xargs -0 sha256sum | hash_inputs
}

# program FOLDER NAME ARGUMENT...: runs a test program.
program() {
    local path
    path=$(grep -P "^$1\t.*/$2-[0-9a-f]+$" <<<"$PROGRAMS" | cut -f2)
    env --chdir "$ROOT/$1" "$ROOT/$path" "${@:3}"
}

perform() {
    local slow=(--include-ignored --test-threads=1 --nocapture)
    case $1 in
    lifecycles-*) XOAR_SEED=${1#*-} program tests/system soak "${slow[@]}" the_host_survives ;;
    mixed | pool) program tests/system soak "${slow[@]}" "$1::" ;;
    fleet) program toolstack/fleet fleet --ignored ;;
    fleet-demo) "$ROOT/scripts/fleet-demo.sh" --power-cut ;;
    *-main) program tests/system "${1%-*}" "${slow[@]}" --skip :: ;;
    *-*) program tests/system "${1%-*}" "${slow[@]}" "${1#*-}::" ;;
    *) program tests/system "$1" "${slow[@]}" ;;
    esac
}

run() {
    local log=$LOGS/soak-$1.log
    rm -f "$PASSED/$1"
    XOAR_SOAK_PART=$1 report "$1" "$log" with_emulator "$1" perform "$1" && cp "$log" "$PASSED/$1"
}
export -f program perform run

PASSED=$ROOT/out/soak/$(source_key)
mkdir -p "$PASSED"
PROGRAMS=$(test_programs)
all=$(
    seq --format lifecycles-%g "$ROUNDS"
    printf '%s\n' mixed pool fleet fleet-demo
    sed -nE 's|^tests/system\t.*/(.+)-[0-9a-f]+$|\1|p' <<<"$PROGRAMS" | grep -Evx "soak|$SPLIT" | sort
    for name in ${SPLIT//|/ }; do
        program tests/system "$name" --list |
            sed -nE "s/::.*: test$//p; t; s/.*: test$/main/p" | sort -u | sed "s/^/$name-/"
    done
)
for part; do
    grep -qxF -- "$part" <<<"$all" || die "the soak has no part $part, but: ${all//$'\n'/ }"
done

missing() {
    while read -r part; do [ -e "$PASSED/$part" ] || echo "$part"; done <<<"$all"
}

if [ $# = 0 ]; then wanted=$(missing); else wanted=$(printf '%s\n' "$@"); fi
status=0
{ grep -Ev "$ALONE|^$" <<<"$wanted" || true; } | side_by_side "$JOBS" run || status=1
{ grep -E "$ALONE" <<<"$wanted" || true; } | side_by_side 1 run || status=1

say "The parts that have passed on this source have counted:"
find "$PASSED" -type f -exec cat {} + |
    awk '$1 == "counted" { count = $2; $1 = $2 = ""; sum[substr($0, 3)] += count }
         END { for (what in sum) printf "%8d %s\n", sum[what], what }' | sort --key 2
left=$(missing)
[ -z "$left" ] || say "These have yet to pass: ${left//$'\n'/ }"
[ "$status" = 0 ] || die "parts of the soak failed; their logs are in $LOGS"

#!/usr/bin/env bash
# Runs the tests that need no hypervisor. Cargo would run their programs one after another, and
# many of them use only one core.
# shellcheck source=scripts/test-lib.sh
. "$(dirname "$0")/test-lib.sh"

LONGEST=(fleet api_server menus database lifecycle images)

run() {
    local folder=${1%$'\t'*} program=${1#*$'\t'} name
    name=$(basename "$program")
    case $program in
    releases) set -- "other releases of PostgreSQL" scripts/test-postgres-releases.sh --workspace ;;
    examples) set -- "examples in comments" cargo test --locked --workspace --doc ;;
    *) set -- "$folder: ${name%-*}" env --chdir "$folder" "$ROOT/$program" ;;
    esac
    report "$1" "$LOGS/host/$name.log" "${@:2}"
}
export -f run

cd "$ROOT"
rm -rf "$LOGS/host"
mkdir "$LOGS/host"
programs=$(test_programs | grep -v $'^tests/system\t' | longest_first "${LONGEST[@]}")
printf '%s\n' releases examples "$programs" | side_by_side "$JOBS" run ||
    die "host tests failed; their output is in $LOGS/host"

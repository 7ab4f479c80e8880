# shellcheck shell=bash
# Shared by the scripts that run test programs side by side.
# shellcheck source=scripts/lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

export ROOT LOGS=$ROOT/out/test-logs
mkdir -p "$LOGS"

# Builds every test program, and prints its package's folder and its path, both relative to ROOT
# and with a tab between them. All are built in one go, so that they share their dependencies.
test_programs() {
    cd "$ROOT" || return
    cargo test --locked --workspace --no-run --message-format json-render-diagnostics |
        sed -nE 's|.*"manifest_path":"([^"]+)/Cargo.toml".*"test":true},"features".*"executable":"([^"]+)".*|\1\t\2|p' |
        while IFS=$'\t' read -r folder program; do
            printf '%s\t%s\n' "$(realpath --relative-to . "$folder")" "$(realpath --relative-to . "$program")"
        done
}

# with_emulator NAME COMMAND...: runs the system tests of that name. Those of the demo and of the lab
# itself get Debian's QEMU, as users do, and the others get the quicker one of tests/emulator.
with_emulator() {
    case $1 in
    demo | lab) "${@:2}" ;;
    *) XOAR_QEMU=${XOAR_QEMU:-$ROOT/out/parts/emulator/qemu-system-x86_64} "${@:2}" ;;
    esac
}
export -f with_emulator

# longest_first NAME...: sorts the programs on standard input so that those named come first, in
# that order. No long one is then left running by itself at the end.
longest_first() {
    local programs name
    programs=$(cat)
    for name; do grep -E "/$name-[0-9a-f]+$" <<<"$programs" || true; done
    grep -Ev "/($(IFS='|' && echo "$*"))-[0-9a-f]+$" <<<"$programs" || true
}

# report NAME LOG COMMAND...: runs the command, and then prints all of its output in one piece.
report() {
    local status=0 start=$SECONDS
    "${@:3}" >"$2" 2>&1 </dev/null || status=1
    echo "==> $1, in $((SECONDS - start)) s" | cat - "$2"
    [ "$status" = 0 ] || echo "==> $1 FAILED"
    return "$status"
}
export -f report

# side_by_side COUNT FUNCTION: calls the exported function with each line of standard input, COUNT
# at a time. It fails at the end if any call has failed.
side_by_side() {
    xargs --no-run-if-empty --delimiter '\n' --max-args 1 --max-procs "$1" bash -c "$2"' "$@"' -
}

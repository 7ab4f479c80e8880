#!/usr/bin/env bash
# Prints the trusted lines, and fails if the Builder and nanOS have more of ours than they may.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

LIMIT=5000
GENERATED=$ROOT/lib/xen-abi/src/sys.rs

# Counts the lines of code in the files named on the standard input: no blank lines, no comments,
# and no test modules, which rustfmt ends with a brace in the first column.
code_lines() {
    # shellcheck disable=SC2016
    xargs -r -d '\n' awk '
        FNR == 1 { tests = 0; previous = "" }
        previous ~ /^#\[cfg\(test\)\]/ && /^mod .*\{/ { tests = 1; count-- }
        { previous = $0 }
        tests { if (/^}/) tests = 0; next }
        NF && $1 !~ /^\/\// { count++ }
        END { print count + 0 }' | awk '{ sum += $1 } END { print sum + 0 }'
}

sources() { find "$1/src" -type f \( -name '*.rs' -o -name '*.[sS]' \) ! -name tests.rs ! -path "$GENERATED"; }
row() { printf '  %-48s %8s\n' "$1" "$2"; }

cd "$ROOT"
# Macros and build scripts run on the build machine, and are not in the Builder.
crates=$(cargo tree --locked --package builder --edges normal,no-proc-macro --prefix none --no-dedupe | sort -u)

echo "The Builder and nanOS (lines of code, without comments and tests)"
ours=0
while read -r name _ path; do
    [[ $path == '('* ]] || continue
    lines=$(sources "${path:1:-1}" | code_lines)
    row "$name" "$lines"
    ours=$((ours + lines))
done <<<"$crates"
row "our own, of at most $LIMIT" "$ours"
row "bindings generated from Xen's headers" "$(code_lines <<<"$GENERATED")"

echo "Their crates from elsewhere (whole, with what is not compiled in)"
grep -qv ')$' <<<"$crates" || row none 0
while read -r name version path; do
    [ -z "$path" ] || continue
    folders=("${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${version#v}")
    [ -d "${folders[0]}" ] || die "the source of $name $version is missing; run 'cargo fetch'"
    row "$name $version" "$(sources "${folders[0]}" | code_lines)"
done <<<"$crates"

echo "Our patches to Xen (lines, with comments)"
read -r added removed < <(
    cd / && git apply --numstat "$ROOT"/xen-patches/*.patch | awk '{ a += $1; r += $2 } END { print a, r }'
)
row added "$added"
row removed "$removed"

echo "Xen (compiled lines)"
counts=$(scripts/build-xen.sh --lines)
compiled() { awk -v config="$1" '$1 == config { print $2 }' <<<"$counts"; }
row "our config, with our patches" "$(compiled xoar)"
row "Xen's default config" "$(compiled default)"
row "fewer than the default, in percent" $((100 * ($(compiled default) - $(compiled xoar)) / $(compiled default)))

[ "$ours" -le "$LIMIT" ] || die "the Builder and nanOS have $ours lines of our own, over the limit of $LIMIT"

#!/usr/bin/env bash
# Usage: xen-patches.sh apply FOLDER | checkout FOLDER | export FOLDER
# `apply` patches the Xen tree in that folder, and reports every patch that does not fit.
# `checkout` makes a git repository of Xen with a commit for each patch, after the tag `base`.
# `export` writes that repository's commits back to xen-patches/.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

[ $# = 2 ] || die "usage: $0 apply|checkout|export FOLDER"
in_tree() { git -C "$tree" "$@"; }
apply_patch() { LC_ALL=C patch --strip 1 --forward --batch --no-backup-if-mismatch --directory "$tree" --input "$1"; }
tree=$2

case $1 in
apply)
    [ -f "$tree/xen/Rules.mk" ] || die "$tree is not the top of a Xen tree: it has no xen/Rules.mk"
    [ ! -e "$tree/xen/arch/x86/xoar" ] || die "$tree has the patches already"
    patches=("$ROOT"/xen-patches/*.patch) failed=0
    for patch in "${patches[@]}"; do
        verdict=applied
        output=$(apply_patch "$patch" 2>&1) || verdict=FAILED failed=$((failed + 1))
        printf '%-8s%s\n' "$verdict" "${patch##*/}"
        # A hunk that has only moved is not worth a line. One whose context has changed is.
        awk '/^patching file / { file = $3; next }
            !/succeeded/ || /fuzz/ { print "        " (/^Hunk/ ? file ": " : "") $0 }' <<<"$output"
    done
    [ "$failed" = 0 ] ||
        die "$failed of ${#patches[@]} patches failed; what did not fit is in the .rej files named above"
    ;;
checkout)
    [ ! -e "$tree" ] || die "$tree exists already"
    cp -a "$("$ROOT/scripts/xen-source.sh")" "$tree"
    in_tree init --quiet
    # The patches change the hypervisor alone, so `git add -A` must not find the rest.
    printf '%s\n' '/*' '!/xen' >"$tree/.git/info/exclude"
    in_tree add --force xen
    in_tree commit --quiet --message "Debian's Xen"
    in_tree tag base
    author=$(in_tree log -1 --format='%an <%ae>')
    for patch in "$ROOT"/xen-patches/*.patch; do
        { echo "From: $author" && cat "$patch"; } | in_tree am --quiet &>/dev/null && continue
        # Git refuses a hunk whose context an update of Xen has changed, and the build does not.
        apply_patch "$patch" || die "${patch##*/} does not fit; what failed is in the .rej files named above"
        in_tree add --all
        in_tree am --quiet --continue
    done
    ;;
export)
    new=$(mktemp --directory)
    in_tree format-patch --quiet --no-signature --no-numbered --no-stat --output-directory "$new" base
    rm "$ROOT"/xen-patches/*.patch
    for patch in "$new"/*.patch; do
        # Dates and hashes would change every patch at every export.
        name=$(basename "$patch")
        sed '1,/^Date: /d; /^index [0-9a-f]*\.\./d' "$patch" \
            >"$ROOT/xen-patches/${name/xoar-/}"
    done
    rm -r "$new"
    ;;
*) die "unknown action '$1'; use apply, checkout or export" ;;
esac

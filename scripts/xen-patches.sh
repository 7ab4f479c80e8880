#!/usr/bin/env bash
# Usage: xen-patches.sh checkout FOLDER | export FOLDER
# `checkout` makes a git repository of Xen with a commit for each patch, after the tag `base`.
# `export` writes that repository's commits back to xen-patches/.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

[ $# = 2 ] || die "usage: $0 checkout|export FOLDER"
in_tree() { git -C "$tree" "$@"; }
tree=$2

case $1 in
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
        { echo "From: $author" && cat "$patch"; } | in_tree am --quiet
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
*) die "unknown action '$1'; use checkout or export" ;;
esac

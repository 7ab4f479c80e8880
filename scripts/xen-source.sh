#!/usr/bin/env bash
# Usage: xen-source.sh [SUITE RELEASE]
# Prints the folder that holds Debian's newest source of Xen, without our patches, fetching it if
# need be. Beside that folder, `version` names the package, `boot` has its shim and hvmloader, and
# `stock-xen.gz` is Debian's build of it.
# The default is the release of xen-patches/source.conf. It trusts Debian's keys, and no mirror.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/apt.sh
. "$ROOT/scripts/apt.sh"
# shellcheck source=xen-patches/source.conf
. "$ROOT/xen-patches/source.conf"

suite=${1:-$XEN_SUITE}
release=${2:-$(cut -d. -f1,2 <<<"$XEN_TESTED")}
private_apt "xen-apt-$suite"

# Prints the versions of the release that the mirrors offer, the newest first.
offered() {
    update_lists "$suite" main
    apt-cache "${options[@]}" showsrc --only-source xen 2>>"$state/log" |
        awk -v prefix="$release." '$1 == "Version:" && index($2, prefix) == 1 { print $2 }' |
        sort --unique --reverse --version-sort
}

fetch() {
    say "Fetching Debian's Xen $version"
    mkdir "$1/package"
    cd "$1/package"
    apt-get "${options[@]}" source --download-only "xen=$version" >>"$state/log" 2>&1
    # A rebuild of the binaries adds to their version.
    apt-get "${options[@]}" download {"xen-utils-$release","xen-hypervisor-$release-amd64"}"=$version*" >>"$state/log" 2>&1
    dpkg-deb --extract ./xen-utils-*.deb utils
    mv "utils/usr/lib/xen-$release/boot" "$1"
    dpkg-deb --extract ./xen-hypervisor-*.deb hypervisor
    mv "hypervisor/boot/xen-$release-amd64.gz" "$1/stock-xen.gz"
    logged "$1/log" dpkg-source --extract ./xen_*.dsc "$1/src"
    echo "$version" >"$1/version"
    rm -r "$1/package"
}

# Writes to the file `newest` the folder of the newest version that is offered and can be fetched.
refresh() {
    local version folder
    for version in $(offered); do
        folder=$("$0" "$suite" "$release" "$version") && echo "$folder" >"$state/newest" && return
        say "Debian's Xen $version could not be fetched; see $state/log"
    done
}

# Each version is fetched by a process of its own, so that its failure does not end the search.
if [ $# = 3 ]; then
    version=$3
    folder=$(cached xen-source "$(hash_inputs "$0" <<<"$version")" fetch)
    printf '%s/src\n' "$folder"
    exit
fi

exec 8>"$state/lock"
flock 8
# The mirrors are asked once an hour, and whenever this script or source.conf has changed.
if [ -z "$(find "$state/newest" -mmin -60 -newer "$0" -newer "$ROOT/xen-patches/source.conf" 2>/dev/null)" ] ||
    [ ! -d "$(cat "$state/newest")" ]; then
    refresh
fi
folder=$(cat "$state/newest" 2>/dev/null) || true
[ -d "$folder" ] || die "no mirror in this machine's apt sources gave Xen $release from Debian $suite; see $state/log"
echo "$folder"

#!/usr/bin/env bash
# Prints the folder that holds Debian's pinned, unpatched Xen source, fetching it if need be.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=xen-patches/source.conf
. "$ROOT/xen-patches/source.conf"

# Writes the machine's own Debian sources into the folder $1 as source-package entries.
mirror_sources() {
    local file
    for file in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
        [ -f "$file" ] || continue
        case $file in
        *.list) sed -nE 's/^deb[[:space:]]/deb-src /p' "$file" ;;
        *.sources) sed -E 's/^Types:.*/Types: deb-src/' "$file" ;;
        esac >"$1/$(basename "$file")"
    done
}

fetch() {
    local work=$1/apt
    say "Fetching Debian's Xen $XEN_VERSION"
    mkdir -p "$work/sources" "$work/lists/partial"
    mirror_sources "$work/sources"
    # A private set of lists leaves the machine's apt configuration as it is.
    local apt=(apt-get -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$work/sources"
        -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
    # Third-party repositories often have no source index; a missing Xen shows in the next step.
    "${apt[@]}" update >"$1/log" 2>&1 || true
    cd "$work"
    logged "$1/log" "${apt[@]}" source --download-only "xen=$XEN_VERSION"
    sha256sum --quiet --check <<<"$XEN_SHA256  $(echo xen_*.orig.tar.xz)" ||
        die "the Xen source does not have the hash that XEN_SHA256 pins"
    logged "$1/log" dpkg-source --extract ./xen_*.dsc "$1/src"
    cd "$1"
    rm -rf "$work"
}

folder=$(cached xen-source "$(hash_inputs /dev/null <<<"$XEN_VERSION $XEN_SHA256")" fetch)
printf '%s/src\n' "$folder"

#!/usr/bin/env bash
# Fetches out/parts/guest/vmlinux-debug: the symbols of the demo guest's kernel, which `crash` needs.
# shellcheck source=tests/guest/lib.sh
. "$(dirname "$0")/../../../guest/lib.sh"

fetch() {
    say "Downloading $package"
    cd "$1"
    logged "$1/log" apt-get download "$package"
    dpkg-deb --fsys-tarfile ./*.deb | tar --extract --to-stdout --wildcards './usr/lib/debug/boot/vmlinux-*' >vmlinux
    rm ./*.deb
}

package=$(kernel_package linux-image-cloud-amd64)-dbg
publish "$(cached guest-symbols "$(hash_inputs "$0" <<<"$package")" fetch)/vmlinux" "$PARTS/guest/vmlinux-debug"

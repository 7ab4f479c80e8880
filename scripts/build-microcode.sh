#!/usr/bin/env bash
# Gathers Debian's newest microcode for Intel and AMD into out/parts/microcode, as the archive that
# Xen reads. It comes from the same suite as Xen, whose mitigations depend on it.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/apt.sh
. "$ROOT/scripts/apt.sh"
# shellcheck source=xen-patches/source.conf
. "$ROOT/xen-patches/source.conf"

PACKAGES=(intel-microcode amd64-microcode)

build() {
    local out=$1/microcode folder=kernel/x86/microcode package
    say "Fetching Debian's ${offered[*]}"
    cd "$1"
    mkdir -p "$out" "$folder"
    logged log apt-get "${options[@]}" download "${offered[@]}"
    for package in "${PACKAGES[@]}"; do
        dpkg-deb --extract "$package"_*.deb root
        cp "root/usr/share/doc/$package/copyright" "$out/$package.copyright"
    done
    cat root/usr/lib/firmware/intel-ucode/* >"$folder/GenuineIntel.bin"
    cat root/usr/lib/firmware/amd-ucode/*.bin >"$folder/AuthenticAMD.bin"
    touch --date @0 "$folder"/*
    printf '%s\n' "$folder"/* |
        cpio --quiet --create --format newc --owner 0:0 --reproducible >"$out/microcode.cpio"
    printf '%s\n' "${offered[@]}" >"$out/versions"
    rm -r root kernel ./*.deb
}

private_apt "microcode-apt-$XEN_SUITE"
exec 8>"$state/lock"
flock 8
# The mirrors are asked once an hour. With none in reach, the last lists stay.
[ -n "$(find "$state/sources.list" -mmin -60 2>/dev/null)" ] || update_lists "$XEN_SUITE" non-free-firmware
mapfile -t offered < <(apt-cache "${options[@]}" show --no-all-versions "${PACKAGES[@]}" 2>>"$state/log" |
    awk '$1 == "Package:" { name = $2 } $1 == "Version:" { print name "=" $2 }')
if [ "${#offered[@]}" != "${#PACKAGES[@]}" ]; then
    # Many private mirrors leave that component out. `xoar image` warns of an image without it.
    say "No mirror in this machine's apt sources has the microcode in non-free-firmware; see $state/log"
    exit
fi
key=$(hash_inputs "$0" <<<"${offered[*]}")
folder=$(cached microcode "$key" build)
install_part microcode "$key" "$folder"

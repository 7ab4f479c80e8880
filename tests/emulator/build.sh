#!/usr/bin/env bash
# Builds the QEMU of the system tests into out/parts/emulator, from Debian's source and the patches
# beside this file. It uses the firmware of Debian's own QEMU. docs/lab.md says what it is for.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"
# shellcheck source=scripts/apt.sh
. "$ROOT/scripts/apt.sh"

HERE=$ROOT/tests/emulator

build() {
    local log=$1/log patch
    say "Building QEMU for the tests"
    cd "$1"
    private_apt qemu-apt
    update_lists bookworm main
    logged "$log" apt-get "${options[@]}" source --download-only qemu
    logged "$log" dpkg-source --extract ./qemu_*.dsc src
    cd src
    for patch in "$HERE"/*.patch; do
        logged "$log" patch --strip 1 --fuzz 0 --input "$patch"
    done
    cp "$HERE/devices.mak" configs/devices/x86_64-softmmu/lab.mak
    # Only a machine that is left out has a device tree.
    sed --in-place /TARGET_NEED_FDT/d configs/targets/x86_64-softmmu.mak
    logged "$log" ./configure --target-list=x86_64-softmmu --with-git-submodules=ignore \
        --without-default-features --without-default-devices --with-devices-x86_64=lab \
        --enable-slirp --disable-fdt --disable-install-blobs --disable-werror \
        --disable-debug-info --disable-qom-cast-debug --disable-stack-protector \
        --disable-pie --extra-ldflags=-no-pie \
        --firmwarepath=/usr/share/qemu:/usr/share/seabios:/usr/lib/ipxe/qemu
    logged "$log" ninja -C build -j "$JOBS" qemu-system-x86_64
    mv build/qemu-system-x86_64 "$1"
    rm -r "$1/src" "$1"/qemu_*
}

installed=$(dpkg-query --show --showformat '${source:Version}' qemu-system-x86)
folder=$(cached emulator "$(hash_inputs "$HERE"/* <<<"$installed")" build)
publish "$folder/qemu-system-x86_64" "$PARTS/emulator/qemu-system-x86_64"

#!/usr/bin/env bash
# Usage: build-pc-firmware.sh seabios|ovmf
# Prints a folder with that firmware for HVM guests, compiled from the source in the Debian suite of
# our Xen. Debian's own SeaBIOS reads IDE disks without DMA, and its OVMF does not start under Xen.
# Beside `ovmf` lies `ovmf-vars`, its empty store of variables.
# Only settings and constants differ from Debian's source.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/apt.sh
. "$ROOT/scripts/apt.sh"
# shellcheck source=xen-patches/source.conf
. "$ROOT/xen-patches/source.conf"

# fetch PACKAGE: unpacks Debian's source into ./src, and goes there.
fetch() {
    logged "$log" apt-get "${options[@]}" source --download-only "$1=$version"
    logged "$log" dpkg-source --extract ./*.dsc src
    rm ./*.dsc ./*.tar.*
    cd src
}

# replace FILE OLD NEW: fails unless the file has the pattern OLD.
replace() {
    grep --quiet --extended-regexp "$2" "$1" || die "$1 of Debian's $version has no '$2'"
    sed --in-place --regexp-extended "s|$2|$3|" "$1"
}

build_seabios() {
    local log=$1/log
    say "Building SeaBIOS $version"
    cd "$1"
    fetch seabios
    printf 'CONFIG_%s\n' QEMU=y XEN=y ROM_SIZE=256 ATA_DMA=y ATA_PIO32=y | tee wanted >.config
    logged "$log" make PYTHON=python3 olddefconfig
    check_kconfig wanted
    logged "$log" make --jobs "$JOBS" PYTHON=python3 EXTRAVERSION="-debian-$version" out/bios.bin
    mv out/bios.bin "$1/seabios"
    rm -r "$1/src"
}

build_ovmf() {
    local log=$1/log layout=OvmfPkg/Include/Fdf/OvmfPkgDefines.fdf.inc setting
    say "Building OVMF $version for Xen"
    cd "$1"
    fetch edk2
    # hvmloader copies the code into whole mebibytes of RAM below 4 GiB. The variables lie below
    # those, where the QemuVM answers for them: see service-vms/qemu/src/flash.rs.
    for setting in FW_BASE_ADDRESS=0xFFEE0000 FW_SIZE=0x120000 FW_BLOCKS=0x120 \
        CODE_BASE_ADDRESS=0xFFF00000 CODE_SIZE=0x100000 CODE_BLOCKS=0x100 \
        FVMAIN_SIZE=0xEC000 SECFV_OFFSET=0x10C000; do
        replace "$layout" "^DEFINE ${setting%=*} +=.*" "DEFINE ${setting/=/ = }"
    done
    # Linux trusts the firmware's random numbers, which would come from a timer.
    replace OvmfPkg/OvmfXen.dsc 'MdeModulePkg/Library/BaseRngLibTimerLib/BaseRngLibTimerLib' \
        MdePkg/Library/BaseRngLib/BaseRngLib
    # Only TCP needs OpenSSL, which takes as long to compile as all the rest. PXE needs no TCP.
    replace OvmfPkg/OvmfXen.dsc '.*Hash2DxeCrypto.inf' ''
    replace OvmfPkg/OvmfXen.fdf '.*Hash2DxeCrypto.inf' ''
    # The PC has one PCI bus, and each look at an empty slot of the other 255 is a trip to QEMU.
    replace OvmfPkg/Library/PciHostBridgeLibScan/ScanForRootBridges.c 'PrimaryBus <= PCI_MAX_BUS' 'PrimaryBus == 0'
    # A tick takes dozens of VM exits. At 100 a second, an emulated host does little else.
    replace OvmfPkg/LocalApicTimerDxe/LocalApicTimerDxe.h '(DEFAULT_TIMER_TICK_DURATION +)100000' '\1500000'

    # The tools run for a few seconds, so optimising them takes longer than it saves.
    logged "$log" make --jobs "$JOBS" --directory BaseTools/Source/C EXTRA_OPTFLAGS=-O0
    # shellcheck disable=SC2016
    PYTHON_COMMAND=python3 logged "$log" bash -c 'flags=("$@") && set -- && . ./edksetup.sh && build "${flags[@]}"' - \
        -n "$JOBS" --arch X64 --tagname GCC5 --buildtarget RELEASE --platform OvmfPkg/OvmfXen.dsc \
        -D FD_SIZE_1MB -D BUILD_SHELL=FALSE -D NETWORK_ISCSI_ENABLE=FALSE
    mv Build/OvmfXen/RELEASE_GCC5/FV/OVMF_CODE.fd "$1/ovmf"
    mv Build/OvmfXen/RELEASE_GCC5/FV/OVMF_VARS.fd "$1/ovmf-vars"
    rm -r "$1/src"
}

# built PACKAGE BUILD: prints the folder that BUILD makes of the newest source of PACKAGE.
built() {
    local version
    version=$(apt-cache "${options[@]}" showsrc --only-source "$1" 2>>"$state/log" |
        awk '$1 == "Version:" { print $2 }' | sort --version-sort | tail -n 1)
    [ -n "$version" ] || die "no mirror in this machine's apt sources has $1 from Debian $XEN_SUITE; see $state/log"
    cached "$1" "$(hash_inputs /dev/null <<<"$version $(declare -f "$2")")" "$2"
}

# This keeps the lists of the suite up to date.
"$ROOT/scripts/xen-source.sh" >/dev/null
private_apt "xen-apt-$XEN_SUITE"
case $1 in
seabios) built seabios build_seabios ;;
ovmf) built edk2 build_ovmf ;;
*) die "unknown firmware '$1'; use seabios or ovmf" ;;
esac

#!/usr/bin/env bash
# Gathers what guests start in, and what a QemuVM runs, into out/parts/firmware. All of it is
# Debian's: the PV shim, hvmloader, SeaBIOS, QEMU for Xen, and GRUB for Xen with our first menu.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

MENU=$ROOT/service-vms/builder/grub.cfg
QEMU=/usr/libexec/xen-qemu-system-i386
QEMU_DATA=(/usr/share/seabios/vgabios-{cirrus,stdvga}.bin /usr/share/qemu/keymaps/en-us)
GRUB_MODULES=(normal configfile legacycfg linux search test echo halt reboot sleep true loadenv
    regexp minicmd ls cat part_msdos part_gpt lvm mdraid1x ext2 xfs btrfs fat iso9660 gzio xzio
    lzopio memdisk tar)

# Prints GRUB for the platform $1.
grub() {
    grub-mkimage --format "$1" --directory "xen/usr/lib/grub/$1" --config start.cfg \
        --memdisk menu.tar "${GRUB_MODULES[@]}"
}

build() {
    local out=$1/firmware file package boot
    say "Gathering the firmware and QEMU"
    cd "$1"
    mkdir "$out"
    mkdir xen
    package=grub-xen-bin=$(dpkg-query --show --showformat '${Version}' grub-common)
    unpack_package xen
    boot=$(xen_utils)/usr/lib/xen-4.17/boot
    cp "$boot/xen-shim" "$out/shim"
    cp "$boot/hvmloader" "$out/hvmloader"
    cp /usr/share/seabios/bios-256k.bin "$out/seabios"

    tar --create --file menu.tar --directory "$(dirname "$MENU")" grub.cfg
    echo 'normal (memdisk)/grub.cfg' >start.cfg
    grub x86_64-xen >"$out/grub-pv"
    grub i386-xen_pvh >"$out/grub-pvh"

    for file in "$QEMU" "${QEMU_DATA[@]}" "${libraries[@]}"; do
        install -D "$file" "root$file"
    done
    (cd root && find . -mindepth 1 -exec touch --date @0 {} + &&
        find . -mindepth 1 | sort | cpio --quiet --create --format newc --owner 0:0 --reproducible) |
        zstd --quiet -12 >"$out/qemu.cpio.zst"
    rm -r xen root menu.tar start.cfg
}

mapfile -t libraries < <(ldd "$QEMU" | grep --only-matching '/[^ ]*')
key=$(dpkg-query --show libxen-dev seabios grub-common |
    hash_inputs "$0" "$MENU" "$QEMU" "${libraries[@]}")
folder=$(cached firmware "$key" build)
install_part firmware "$key" "$folder"

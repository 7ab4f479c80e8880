#!/usr/bin/env bash
# Gathers what guests start in, and what a QemuVM runs, into out/parts/firmware. All of it is
# Debian's: the PV shim, hvmloader, SeaBIOS, OVMF, iPXE, QEMU for Xen, and GRUB for Xen with our scripts.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

GRUB=$ROOT/lib/guest-grub
QEMU=/usr/libexec/xen-qemu-system-i386
QEMU_DATA=(/usr/share/seabios/vgabios-{cirrus,stdvga}.bin /usr/share/qemu/keymaps/en-us
    /usr/lib/ipxe/qemu/efi-{e1000,rtl8139}.rom)
GRUB_MODULES=(normal configfile legacycfg syslinuxcfg linux search probe test eval tr regexp echo
    halt reboot sleep true loadenv keystatus all_video minicmd ls cat part_msdos part_gpt lvm
    mdraid1x loopback ext2 xfs btrfs reiserfs fat iso9660 udf squash4 gzio xzio lzopio memdisk tar)
# The Builder writes a guest's settings over the start of this comment.
SETTINGS_MARK='# Settings go here.'
SETTINGS_BYTES=2048

# Prints GRUB for the platform $1, and then the offset of its settings as 4 little-endian bytes.
grub() {
    local folder=xen/usr/lib/grub/$1 file section old new offset
    grep --invert-match '^#' "$GRUB/renamed.txt" | while read -r file section old new; do
        objcopy --dump-section "$section=strings" "$folder/$file"
        grep --quiet --null-data --line-regexp "$old" strings || die "GRUB's $file has no $old"
        sed --null-data --in-place "s/^$old\$/$new/" strings
        objcopy --update-section "$section=strings" "$folder/$file"
    done
    grub-mkimage --format "$1" --directory "$folder" --config start.cfg --memdisk scripts.tar \
        --output image "${GRUB_MODULES[@]}"
    offset=$(grep --text --only-matching --byte-offset --fixed-strings "$SETTINGS_MARK" image)
    cat image
    perl -e 'print pack "V", shift' "${offset%%:*}"
}

build() {
    local out=$1/firmware file package
    say "Gathering the firmware and QEMU"
    cd "$1"
    mkdir "$out"
    mkdir xen
    package=grub-xen-bin=$(dpkg-query --show --showformat '${Version}' grub-common)
    unpack_package xen
    cp "$boot/xen-shim" "$out/shim"
    cp "$boot/hvmloader" "$out/hvmloader"
    cp "$seabios/seabios" "$ovmf/ovmf" "$out"

    cp -r "$GRUB/scripts" scripts
    printf '%s\n' "$(printf "%-${SETTINGS_BYTES}s" "$SETTINGS_MARK")" >scripts/settings.cfg
    tar --create --file scripts.tar --directory scripts --sort name --mtime @0 .
    # `normal` would let a guest's own modules take the place of the scripts' functions.
    printf 'configfile (memdisk)/start.cfg\nhalt\n' >start.cfg
    grub x86_64-xen >"$out/grub-pv"
    grub i386-xen_pvh >"$out/grub-pvh"

    for file in "$QEMU" "${QEMU_DATA[@]}" "${libraries[@]}"; do
        install -D "$file" "root$file"
    done
    cp "$ovmf/ovmf-vars" root/
    (cd root && find . -mindepth 1 -exec touch --date @0 {} + &&
        find . -mindepth 1 | sort | cpio --quiet --create --format newc --owner 0:0 --reproducible) |
        zstd --quiet -12 >"$out/qemu.cpio.zst"
    rm -r xen root scripts scripts.tar start.cfg strings image
}

mapfile -t libraries < <(ldd "$QEMU" | grep --only-matching '/[^ ]*')
boot=$("$ROOT/scripts/xen-source.sh")/../boot
seabios=$("$ROOT/scripts/build-pc-firmware.sh" seabios)
ovmf=$("$ROOT/scripts/build-pc-firmware.sh" ovmf)
key=$(dpkg-query --show libxen-dev seabios ipxe-qemu grub-common |
    hash_inputs "$0" "$boot"/{xen-shim,hvmloader} "$seabios/seabios" "$ovmf"/ovmf{,-vars} \
        "$GRUB"/renamed.txt "$GRUB"/scripts/* "$QEMU" "${libraries[@]}")
folder=$(cached firmware "$key" build)
install_part firmware "$key" "$folder"

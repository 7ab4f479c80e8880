#!/usr/bin/env bash
# Builds the guests of the demo and the tests into out/parts/guest, from Debian's kernels as Debian
# ships them. A lab turns each of these files into a volume.
#   vmlinuz, initrd, demo-disk   the cloud kernel, a small initrd, and an empty ext4 disk
#   demo-hvm-disk                a PC's disk with GRUB, the generic kernel and such an initrd
# shellcheck source=tests/guest/lib.sh
. "$(dirname "$0")/lib.sh"

PROGRAMS=(/usr/bin/postmark)
XEN_MODULES=(xen-blkfront xen-netfront)
# Tests load these themselves.
SPARE_MODULES=(xen-evtchn xen-gntdev xen-gntalloc xen-privcmd xenfs)
# What a PC's drives, its NICs, its power button and ext4 take in Debian's generic kernel.
PC_MODULES=(sym53c8xx ata_piix sd_mod sr_mod e1000 8139cp button evdev crc32c_generic ext4)
GRUB=/usr/lib/grub/i386-pc

build_hvm_disk() {
    make_root root "$generic" "${XEN_MODULES[@]}" "${PC_MODULES[@]}"
    mkdir -p disk/boot/grub
    cp "$generic/vmlinuz" disk/boot/
    cp "$GUEST/hvm-grub.cfg" disk/boot/grub/grub.cfg
    "$GUEST/pack.sh" root | zstd --quiet -12 >disk/boot/initrd
    make_ext4 partition 47M -L demo -d disk

    truncate --size 48M demo-hvm-disk
    /sbin/sfdisk --quiet demo-hvm-disk <<<'start=2048, bootable'
    write() { dd of=demo-hvm-disk conv=notrunc,sparse status=none "$@"; }
    write if="$GRUB/boot.img" bs=440 count=1
    grub-mkimage --format i386-pc --prefix '(,msdos1)/boot/grub' biosdisk part_msdos ext2 normal \
        linux serial terminal echo >core.img
    write if=core.img seek=1
    write if=partition bs=1M seek=1
    rm -r root disk partition core.img
}

build() {
    local module
    say "Building the guests"
    cd "$1"
    make_root root "$cloud" "${XEN_MODULES[@]}"
    for module in "${SPARE_MODULES[@]}"; do
        cp "$(find "$cloud" -name "$module.ko")" root/modules/
    done
    "$GUEST/pack.sh" root "${PROGRAMS[@]}" >initrd
    rm -r root
    make_ext4 demo-disk 64M
    build_hvm_disk
}

cloud=$(debian_kernel linux-image-cloud-amd64)
generic=$(debian_kernel linux-image-amd64)
mapfile -t files < <(find "$GUEST" -type f | sort)
key=$(hash_inputs "${files[@]}" /bin/busybox "$GRUB/kernel.img" "${PROGRAMS[@]}" <<<"$cloud $generic")
folder=$(cached guest "$key" build)
publish "$cloud/vmlinuz" "$PARTS/guest/vmlinuz"
for file in initrd demo-disk demo-hvm-disk; do
    publish "$folder/$file" "$PARTS/guest/$file"
done

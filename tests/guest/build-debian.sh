#!/usr/bin/env bash
# Builds out/parts/guest/debian-disk: a Debian root filesystem with a boot menu and two kernels.
# /vmlinuz and /initrd.img lead to the generic one, and their `.old` twins to the cloud one.
# shellcheck source=tests/guest/lib.sh
. "$(dirname "$0")/lib.sh"

# add_kernel FOLDER FLAVOUR LINK_SUFFIX MODULE...
add_kernel() {
    make_root root "$1" "${@:4}"
    "$GUEST/pack.sh" root >"disk/boot/initrd.img-$2"
    cp "$1/vmlinuz" "disk/boot/vmlinuz-$2"
    ln -s "boot/vmlinuz-$2" "disk/vmlinuz$3"
    ln -s "boot/initrd.img-$2" "disk/initrd.img$3"
    rm -r root
}

build() {
    say "Installing Debian for a guest"
    cd "$1"
    install_debian disk sysvinit-core
    cp -r "$GUEST/debian/." disk
    add_kernel "$generic" generic '' xen-blkfront crc32c_generic ext4
    add_kernel "$cloud" cloud .old xen-blkfront
    make_ext4 debian-disk 192M -d disk
    rm -rf disk
}

cloud=$(debian_kernel linux-image-cloud-amd64)
generic=$(debian_kernel linux-image-amd64)
mapfile -t files < <(find "$GUEST"/{debian,root} -type f | sort)
folder=$(cached guest-debian "$(hash_inputs "$0" "${files[@]}" <<<"$cloud $generic")" build)
publish "$folder/debian-disk" "$PARTS/guest/debian-disk"

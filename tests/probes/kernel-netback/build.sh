#!/usr/bin/env bash
# Builds the baseline of the network benchmark into out/parts/kernel-netback: a driver VM with
# Debian's kernel, its xen-netback and its bridge.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../../scripts/lib.sh"

HERE=$ROOT/tests/probes/kernel-netback
MODULES=(virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci failover
    net_failover virtio_net llc stp bridge xen-netback)

package=$(apt-cache depends linux-image-cloud-amd64 | awk '$1 == "Depends:" { print $2; exit }')

# number OFFSET SIZE: a field of the kernel's boot header.
number() { od --address-radix n --skip-bytes "$1" --read-bytes "$2" --format "u$2" vmlinuz; }

build() {
    say "Building the baseline NetBack from $package"
    cd "$1"
    logged log apt-get download "$package"
    dpkg-deb --extract ./*.deb package
    mv package/boot/vmlinuz-* vmlinuz
    # The payload's last four bytes are its unpacked size.
    dd if=vmlinuz iflag=skip_bytes,count_bytes bs=1M status=none \
        skip=$((($(number 0x1f1 1) + 1) * 512 + $(number 0x248 4))) \
        count=$(($(number 0x24c 4) - 4)) | lz4 --decompress >vmlinux

    mkdir -p root/{dev,modules,sys}
    install "$HERE/init.sh" root/init
    local module
    for module in "${MODULES[@]}"; do
        find package -name "$module.ko" -exec cp {} root/modules/ \;
    done
    "$ROOT/tests/guest/pack.sh" root /bin/busybox >initrd
    rm -r ./*.deb package root vmlinuz
}

folder=$(cached kernel-netback "$(hash_inputs "$HERE"/*.sh /bin/busybox <<<"$package")" build)
publish "$folder/vmlinux" "$PARTS/kernel-netback/vmlinux"
publish "$folder/initrd" "$PARTS/kernel-netback/initrd"

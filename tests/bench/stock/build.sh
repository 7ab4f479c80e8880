#!/usr/bin/env bash
# Builds the baseline into out/parts/stock: Xen 4.17 with its default config, and Debian as its dom0.
#   pvh.iso, pv.iso   Xen, and Debian's kernel as that kind of dom0
#   disk              dom0's root filesystem with the guests' kernels, then the guest's disk
#   xen-syms          the hypervisor's symbols
# shellcheck source=tests/guest/lib.sh
. "$(dirname "$0")/../../guest/lib.sh"

HERE=$ROOT/tests/bench/stock
# Without the first Xen traps every RDTSC in the emulator, and without the second domains crash there.
PATCHES=("$HERE"/{tsc-stable,svm-exit-after-irq}.patch)
# The lab's cures, as docs/lab.md gives them. The memory is that of the paper's dom0.
XEN_OPTIONS='dom0_mem=750M,max:750M com1=115200,8n1 console=com1 iommu=no-sharept
    spec-ctrl=no,eager-fpu bootscrub=0 smt=1 tsc=stable svm-exit-after-irq'
# Xoar's driver VMs are built without Linux's mitigations, so dom0 runs without them.
LINUX_OPTIONS='console=hvc0 quiet clearcpuid=4 lpj=10000000 random.trust_cpu=on mitigations=off
    root=/dev/nvme0n1p1 rdinit=/etc/switch-root.sh'
MODULES=(nvme crc32c_generic ext4 virtio_pci virtio_net bridge xenfs xen-evtchn xen-gntdev
    xen-netback xen-blkback)
ROOT_MIB=512

build_xen() {
    local patch
    say "Building stock Xen"
    cp -a "$source" "$1/src"
    for patch in "${PATCHES[@]}"; do
        logged "$1/log" patch --strip 1 --directory "$1/src" --input "$patch"
    done
    logged "$1/log" make --directory "$1/src/xen" defconfig
    logged "$1/log" make --directory "$1/src/xen" -j "$JOBS"
    mv "$1"/src/xen/{xen.gz,xen-syms} "$1"
    rm -rf "$1/src"
}

build_dom0() {
    say "Installing Debian for dom0"
    cd "$1"
    install_debian root xen-utils-4.17,iproute2,busybox
}

# number OFFSET SIZE: a field of the kernel's boot header.
number() { od --address-radix n --skip-bytes "$1" --read-bytes "$2" --format "u$2" "$generic/vmlinuz"; }

build_images() {
    local kind
    cd "$1"
    mkdir -p iso/boot/grub
    cp "$xen/xen.gz" iso/boot/
    # Unpacked here, as Xoar's kernel is. The payload's last four bytes are its unpacked size.
    dd if="$generic/vmlinuz" iflag=skip_bytes,count_bytes bs=1M status=none \
        skip=$((($(number 0x1f1 1) + 1) * 512 + $(number 0x248 4))) \
        count=$(($(number 0x24c 4) - 4)) | xz --decompress >iso/boot/vmlinux
    make_root root "$generic" "${MODULES[@]}"
    "$GUEST/pack.sh" root >iso/boot/initrd
    for kind in pvh pv; do
        printf '%s\n' "multiboot2 /boot/xen.gz dom0=$kind ${XEN_OPTIONS//$'\n'/}" \
            "module2 /boot/vmlinux ${LINUX_OPTIONS//$'\n'/}" 'module2 /boot/initrd' boot >iso/boot/grub/grub.cfg
        logged log grub-mkrescue --fonts= --locales= --themes= --directory=/usr/lib/grub/i386-pc -o "$kind.iso" iso
    done
    rm -r iso root
}

build_disk() {
    cd "$1"
    cp -al "$dom0/root" root
    install "$HERE/init.sh" root/sbin/init
    mkdir root/var/lib/bench
    cp "${kernels[@]}" root/var/lib/bench/
    ln -s /dev/nvme0n1p2 root/var/lib/bench/bench-disk
    make_ext4 root.ext4 "${ROOT_MIB}M" -d root
    truncate --size 16G disk
    /sbin/sfdisk --quiet disk <<<"start=1MiB, size=${ROOT_MIB}MiB"$'\n'"start=$((1 + ROOT_MIB))MiB"
    dd if=root.ext4 of=disk bs=1M seek=1 conv=notrunc,sparse status=none
    dd if="$PARTS/bench/disk" of=disk bs=1M seek=$((1 + ROOT_MIB)) conv=notrunc,sparse status=none
    rm -r root root.ext4
}

key_of() { hash_inputs "${@:2}" <<<"$(declare -f "$1")${context:-}"; }

# Debian 12's xl talks to no other release of Xen.
source=$("$ROOT/scripts/xen-source.sh" bookworm 4.17)
generic=$(debian_kernel linux-image-amd64)
kernels=("$PARTS"/guest/{vmlinuz,initrd} "$PARTS/bin/hello")
xen=$(cached stock-xen "$(context=$source key_of build_xen "${PATCHES[@]}")" build_xen)
dom0=$(cached stock-dom0 "$(key_of build_dom0)" build_dom0)
images=$(cached stock-images "$(context=$xen$generic key_of build_images "$0" "$GUEST/root/etc/switch-root.sh")" build_images)
disk=$(cached stock-disk "$(context=$dom0 key_of build_disk "$HERE/init.sh" "${kernels[@]}" "$PARTS/bench/key")" build_disk)
mkdir -p "$PARTS/stock"
ln -sf "$xen/xen-syms" "$images"/{pvh,pv}.iso "$disk/disk" "$PARTS/stock/"

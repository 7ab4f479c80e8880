#!/usr/bin/env bash
# Builds out/parts/guest/debian-cloud-disk: Debian with systemd, cloud-init and sshd, on a GPT disk
# that boots by UEFI. It stands for Debian's own cloud image, which no package mirror has.
# cloud-init and its configuration are as Debian ships them, and know nothing of Xoar.
# shellcheck source=tests/guest/lib.sh
. "$(dirname "$0")/../../../guest/lib.sh"

PACKAGES=systemd-sysv,udev,kmod,e2fsprogs,ifupdown,cloud-init,openssh-server,sudo,efibootmgr
# The first two of cloud-init's four stages set up the network, the name, users, keys and files.
# Each of these units would cost an emulated guest many seconds.
MASKED=({cloud-config,cloud-final,getty@tty1,serial-getty@,systemd-journal-flush,systemd-pstore}.service
    {systemd-random-seed,e2scrub_reap,getty-static,ldconfig,systemd-journal-catalog-update}.service
    {systemd-sysusers,systemd-update-utmp,systemd-update-utmp-runlevel,modprobe@}.service
    {dev-hugepages,dev-mqueue,sys-kernel-debug,sys-kernel-tracing}.mount timers.target)
ESP_MIB=8

add_kernel() {
    logged log apt-get download "$package"
    mkdir kernel
    dpkg-deb --fsys-tarfile ./*.deb | tar --extract --directory kernel --wildcards \
        '*/modules.'{builtin,builtin.modinfo,order} '*/kernel/fs/'{fat,efivarfs,nls/nls_{ascii,cp437,utf8}}'*'
    cp -r kernel/lib/modules root/usr/lib/
    logged log /sbin/depmod --basedir root "$(basename kernel/lib/modules/*)"
    cp "$kernel/vmlinuz" root/boot/
    make_root initrd "$kernel" xen-blkfront xen-netfront
    "$GUEST/pack.sh" initrd >root/boot/initrd.img
    mkdir root/boot/grub
    cat >root/boot/grub/grub.cfg <<END
set timeout=0
menuentry 'Debian GNU/Linux' {
    linux /boot/vmlinuz root=/dev/xvda1 rw console=hvc0 quiet rdinit=/etc/switch-root.sh \\
        \$lab_options lpj=10000000 no_timer_check random.trust_cpu=on
    initrd /boot/initrd.img
}
END
    # As for the demo's guest, which is no PC either.
    # shellcheck disable=SC2016
    sed -i '1a if [ "$grub_platform" != efi ]; then set lab_options=clearcpuid=4; fi' root/boot/grub/grub.cfg
    rm -r kernel initrd ./*.deb
}

make_esp() {
    grub-mkimage --format x86_64-efi --prefix '(,gpt1)/boot/grub' --output grub.efi \
        part_gpt ext2 normal linux test efi_gop
    mformat -C -T $((ESP_MIB * 2048)) -i esp ::
    mmd -i esp ::EFI ::EFI/BOOT ::EFI/debian
    mcopy -i esp grub.efi ::EFI/BOOT/BOOTX64.EFI
    mcopy -i esp grub.efi ::EFI/debian/grubx64.efi
}

build() {
    local unit
    say "Installing Debian with cloud-init for a guest"
    cd "$1"
    install_debian root "$PACKAGES"
    add_kernel
    # An image leaves these to its first boot.
    rm root/etc/ssh/ssh_host_* root/etc/hostname root/etc/resolv.conf
    : >root/etc/machine-id
    for unit in "${MASKED[@]}"; do
        ln -sf /dev/null "root/etc/systemd/system/$unit"
    done
    rm -r root/var/lib/dpkg/info root/usr/share/i18n root/usr/lib/x86_64-linux-gnu/gconv
    make_ext4 partition 320M -d root
    make_esp

    truncate --size $((1 + ESP_MIB + 320 + 1))M disk
    # As in Debian's image, the root file system is the first partition and the last on the disk.
    /sbin/sfdisk --quiet disk <<END
label: gpt
disk15: start=1MiB, size=${ESP_MIB}MiB, type=uefi
disk1: start=$((1 + ESP_MIB))MiB, size=320MiB, type=linux
END
    dd if=esp of=disk bs=1M seek=1 conv=notrunc,sparse status=none
    dd if=partition of=disk bs=1M seek=$((1 + ESP_MIB)) conv=notrunc,sparse status=none
    rm -rf root partition esp grub.efi
}

package=$(kernel_package linux-image-cloud-amd64)
kernel=$(debian_kernel linux-image-cloud-amd64)
mapfile -t files < <(find "$GUEST/root" -type f | sort)
folder=$(cached guest-cloud "$(hash_inputs "$0" "${files[@]}" <<<"$kernel")" build)
publish "$folder/disk" "$PARTS/guest/debian-cloud-disk"

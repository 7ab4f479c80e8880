#!/usr/bin/env bash
# Builds the guest of the demo and the tests into out/parts/guest: Debian's cloud kernel as Debian
# ships it, a small initrd, and an empty ext4 disk. A lab turns each of these files into a volume.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"

HERE=$ROOT/tests/guest
MODULES=(xen-netfront xen-blkfront xen-evtchn xen-gntdev xen-gntalloc xen-privcmd xenfs)
PROGRAMS=(/usr/bin/postmark)

package=$(apt-cache depends linux-image-cloud-amd64 | awk '$1 == "Depends:" { print $2; exit }') ||
    true
[ -n "$package" ] || die "apt does not know linux-image-cloud-amd64; run 'apt-get update'"

download() {
    say "Downloading $package"
    cd "$1"
    logged "$1/log" apt-get download "$package"
    dpkg-deb --fsys-tarfile ./*.deb |
        tar --extract --wildcards './boot/vmlinuz-*' '*/kernel/*/xen*.ko'
    rm ./*.deb
}

build() {
    local root=$1/root module
    say "Building the guest's initrd"
    cp -r "$HERE/root" "$root"
    mkdir -p "$root"/{bin,dev,mnt,modules,proc,sbin,sys,tmp}
    cp /bin/busybox "$root/bin/"
    # Links made here cost the emulated guest nothing at boot.
    /bin/busybox --list | grep -vx busybox | xargs -I{} ln -s busybox "$root/bin/{}"
    ln -s bin/busybox "$root/init"
    # The kernel runs these two when Xen asks it to stop.
    ln -s ../bin/busybox "$root/sbin/poweroff"
    ln -s ../bin/busybox "$root/sbin/reboot"
    for module in "${MODULES[@]}"; do
        cp "$(find "$kernel" -name "$module.ko")" "$root/modules/"
    done
    "$HERE/pack.sh" "$root" "${PROGRAMS[@]}" >"$1/initrd"
    rm -r "$root"
    logged "$1/log" /sbin/mke2fs -t ext4 -E lazy_itable_init=0,lazy_journal_init=0 "$1/demo-disk" 64M
}

kernel=$(cached guest-kernel "$(hash_inputs <<<"$package")" download)
mapfile -t files < <(find "$HERE" -type f | sort)
folder=$(cached guest "$(hash_inputs "${files[@]}" /bin/busybox "${PROGRAMS[@]}" <<<"$package")" build)
publish "$kernel"/boot/vmlinuz-* "$PARTS/guest/vmlinuz"
publish "$folder/initrd" "$PARTS/guest/initrd"
publish "$folder/demo-disk" "$PARTS/guest/demo-disk"

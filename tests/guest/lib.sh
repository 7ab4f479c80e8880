# shellcheck shell=bash
# Shared by the scripts that build guests: Debian's kernels, and initrds for them.
# shellcheck source=scripts/lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/../../scripts/lib.sh"

GUEST=$ROOT/tests/guest

# Prints the package that Debian's kernel metapackage $1 stands for.
kernel_package() {
    apt-cache depends "$1" 2>/dev/null | awk '$1 == "Depends:" { print $2; found = 1; exit } END { exit !found }' ||
        die "apt does not know $1; run 'apt-get update'"
}

# debian_kernel METAPACKAGE: prints a folder with `vmlinuz`, and with the modules that guests use.
debian_kernel() {
    local package
    package=$(kernel_package "$1")
    cached "guest-$1" "$(hash_inputs /dev/null <<<"$package $(declare -f download_kernel)")" download_kernel
}

download_kernel() {
    say "Downloading $package"
    cd "$1"
    logged "$1/log" apt-get download "$package"
    dpkg-deb --fsys-tarfile ./*.deb | tar --extract --wildcards './boot/vmlinuz-*' '*/modules.builtin' \
        '*/modules.order' '*/kernel/'{crypto,lib,block,fs/{ext4,jbd2,mbcache},drivers/{xen,ata,acpi,cdrom,scsi/s}}'*' \
        '*/kernel/drivers/'{block/xen,net/xen,net/mii,input/evdev,net/ethernet/{intel/e1000,realtek}/}'*' \
        '*/kernel/'{fs/{nfs,lockd,fscache,netfs},net/{sunrpc,bridge,802,llc,core},drivers/{nvme,virtio,net/{virtio,net_fail}}}'*' \
        2>>log || [ -d lib ]
    mv boot/vmlinuz-* vmlinuz
    logged log /sbin/depmod --basedir . "$(basename lib/modules/*)"
    rm -r ./*.deb boot
}

# make_root FOLDER KERNEL MODULE...: an initrd's files, which load those modules of that kernel.
make_root() {
    local root=$1 kernel=$2 module
    shift 2
    cp -r "$GUEST/root" "$root"
    mkdir -p "$root"/{bin,dev,mnt,modules,proc,sbin,sys,tmp}
    cp /bin/busybox "$root/bin/"
    # Links made here cost the emulated guest nothing at boot.
    /bin/busybox --list | grep -vx busybox | xargs -I{} ln -s busybox "$root/bin/{}"
    ln -s bin/busybox "$root/init"
    # The kernel runs these two when Xen asks it to stop.
    ln -s ../bin/busybox "$root/sbin/poweroff"
    ln -s ../bin/busybox "$root/sbin/reboot"
    /sbin/modprobe --config /dev/null --dirname "$kernel" --set-version "$(basename "$kernel"/lib/modules/*)" \
        --show-depends --all "$@" | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            cp "$module" "$root/modules/"
            basename "$module"
        done >"$root/modules/order"
}

# make_ext4 FILE SIZE OPTION...
make_ext4() {
    /sbin/mke2fs -q -t ext4 -E lazy_itable_init=0,lazy_journal_init=0 "${@:3}" "$1" "$2" >/dev/null
}

# install_debian FOLDER PACKAGES: a root filesystem with Debian's essential packages and those others.
install_debian() {
    local mirror
    # The machine's own mirror of the release, and its settings for reaching it.
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Codename: bookworm' | sed -n 1p)
    apt-config dump Acquire >apt.conf
    logged log mmdebstrap --variant=essential --include="$2" --aptopt=apt.conf \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/man/*' bookworm debian.tar "$mirror"
    mkdir "$1"
    tar --extract --file debian.tar --directory "$1" --exclude './dev/*'
    rm -f "$1/etc/apt/apt.conf.d/99mmdebstrap" debian.tar apt.conf
}

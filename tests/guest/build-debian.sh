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
    # The machine's own mirror of the release, and its settings for reaching it.
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Codename: bookworm' | sed -n 1p)
    apt-config dump Acquire >apt.conf
    logged log mmdebstrap --variant=essential --include=sysvinit-core --aptopt=apt.conf \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/man/*' bookworm debian.tar "$mirror"
    mkdir disk
    tar --extract --file debian.tar --directory disk --exclude './dev/*'
    rm -f disk/etc/apt/apt.conf.d/99mmdebstrap
    cp -r "$GUEST/debian/." disk
    add_kernel "$generic" generic '' xen-blkfront crc32c_generic ext4
    add_kernel "$cloud" cloud .old xen-blkfront
    make_ext4 debian-disk 192M -d disk
    rm -rf disk debian.tar apt.conf
}

cloud=$(debian_kernel linux-image-cloud-amd64)
generic=$(debian_kernel linux-image-amd64)
mapfile -t files < <(find "$GUEST"/{debian,root} -type f | sort)
folder=$(cached guest-debian "$(hash_inputs "$0" "${files[@]}" <<<"$cloud $generic")" build)
publish "$folder/debian-disk" "$PARTS/guest/debian-disk"

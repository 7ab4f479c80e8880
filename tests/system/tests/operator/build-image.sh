#!/usr/bin/env bash
# Builds out/parts/guest/debian.qcow2 from the guests' Debian disk: with a login prompt, where
# root's password is `operator`, and without what would only make its import longer.
# shellcheck source=tests/guest/lib.sh
. "$(dirname "$0")/../../../guest/lib.sh"

DISK=$PARTS/guest/debian-disk
# What a boot, a login and the test's commands run.
PROGRAMS='init|shutdown|halt|mount|umount|agetty|login|bash|dash|run-parts|id|cat|cut|sync'

build() {
    say "Making a Debian image to import"
    cd "$1"
    mkdir root
    logged log /sbin/debugfs -R 'rdump / root' "$DISK"
    (
        cd root
        rm -r boot/*-generic usr/share/* var/cache/* var/lib/dpkg/info \
            usr/lib/x86_64-linux-gnu/{gconv,perl*,lib{perl,db-,gmp,mvec}*}
        find usr/bin usr/sbin -type f -regextype egrep ! -regex ".*/($PROGRAMS)" -delete
        mv vmlinuz.old vmlinuz
        mv initrd.img.old initrd.img
        sed -i 's|agetty .* hvc0|agetty hvc0|' etc/inittab
        hash=$(perl -e 'print crypt("operator", q($5$test))')
        sed -i "s|^root:[^:]*:|root:$hash:|" etc/passwd
    )
    make_ext4 disk 256M -d root
    qemu-img convert -c -O qcow2 disk debian.qcow2
    rm -r root disk
}

folder=$(cached guest-qcow2 "$(hash_inputs "$0" "$DISK" </dev/null)" build)
publish "$folder/debian.qcow2" "$PARTS/guest/debian.qcow2"

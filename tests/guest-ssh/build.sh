#!/usr/bin/env bash
# Builds out/parts/guest/ssh-initrd: the guests' initrd with Debian's OpenSSH and with xoar-host.
# The server is only unpacked, since installing it would start one on this machine.
# shellcheck source=tests/guest/lib.sh
. "$(dirname "$0")/../guest/lib.sh"

OWN=$ROOT/tests/guest-ssh
CLIENTS=(/usr/bin/{ssh,ssh-add,ssh-keygen})
# The server, and those of its libraries that a machine with only the client may lack.
PACKAGES=(openssh-server libwrap0 libnsl2 libtirpc3)

download() {
    say "Downloading OpenSSH's server"
    cd "$1"
    logged log apt-get download "${PACKAGES[@]}"
    for package in ./*.deb; do dpkg-deb --extract "$package" .; done
    rm ./*.deb
}

build() {
    cd "$1"
    cp -r "$OWN/root" root
    cp "$PARTS/guest/initrd" ssh-initrd
    LD_LIBRARY_PATH=$server/usr/lib/x86_64-linux-gnu:$server/lib/x86_64-linux-gnu "$GUEST/pack.sh" root \
        "$server/usr/sbin/sshd" "${CLIENTS[@]}" "$PARTS/bin/xoar-host" >>ssh-initrd
    rm -r root
}

versions=$(apt-cache show --no-all-versions "${PACKAGES[@]}" | grep ^Version)
server=$(cached sshd "$(hash_inputs /dev/null <<<"$versions")" download)
mapfile -t files < <(find "$OWN" -type f | sort)
key=$(hash_inputs "${files[@]}" "${CLIENTS[@]}" "$PARTS"/{guest/initrd,bin/xoar-host} <<<"$server")
publish "$(cached guest-ssh "$key" build)/ssh-initrd" "$PARTS/guest/ssh-initrd"

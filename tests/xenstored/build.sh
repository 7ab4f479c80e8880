#!/usr/bin/env bash
# Puts Debian's C xenstored and test-xenstore into out/parts/xenstored, with the library that lets
# that daemon run without Xen. Their package is only unpacked: installing it would add services.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"

shim=$ROOT/tests/xenstored/no-hypervisor.c
# The version that goes with the installed libraries.
version=$(dpkg-query --show --showformat '${Version}' libxen-dev)

build() {
    cd "$1"
    logged log apt-get download "xen-utils-4.17=$version"
    dpkg --extract ./*.deb root
    mv root/usr/lib/xen-4.17/bin/{xenstored,test-xenstore} .
    rm -r root ./*.deb
    cc -shared -fPIC -D__XEN_TOOLS__ "$shim" -o no-hypervisor.so -ldl
}

folder=$(cached xenstored "$(hash_inputs "$0" "$shim" <<<"$version")" build)
for file in xenstored test-xenstore no-hypervisor.so; do
    publish "$folder/$file" "$PARTS/xenstored/$file"
done

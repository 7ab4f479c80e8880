#!/usr/bin/env bash
# Puts Debian's C xenstored and test-xenstore into out/parts/xenstored, with the library that lets
# that daemon run without Xen.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"

shim=$ROOT/tests/xenstored/no-hypervisor.c
version=$(dpkg-query --show --showformat '${Version}' libxen-dev)

build() {
    cd "$1"
    utils=$(xen_utils)
    cp "$utils"/usr/lib/xen-4.17/bin/{xenstored,test-xenstore} .
    cc -shared -fPIC -D__XEN_TOOLS__ "$shim" -o no-hypervisor.so -ldl
}

folder=$(cached xenstored "$(hash_inputs "$0" "$shim" <<<"$version")" build)
for file in xenstored test-xenstore no-hypervisor.so; do
    publish "$folder/$file" "$PARTS/xenstored/$file"
done

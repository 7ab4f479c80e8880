#!/usr/bin/env bash
# Builds the hypervisor into out/parts/xen: xen.gz, its symbols, its public headers, and the
# definitions that a FLASK policy for it starts from. XEN_DEBUG=1 turns Xen's assertions on.
# With --lines, prints instead how many lines it compiles, and how many Xen's default config does.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

INPUTS=$ROOT/xen-patches
source=$("$ROOT/scripts/xen-source.sh")

# Builds the configured tree in the current folder, and counts its C and assembly into $1/lines.
compile() {
    logged "$1/log" make -j "$JOBS"
    find . -name '*.o' -not -path './tools/*' | sed -E 's/(\.init)?\.o$//' | sort -u |
        while read -r stem; do cat "$stem".[cS] 2>/dev/null || true; done | wc -l >"$1/lines"
}

build_default() {
    say "Building Xen with its default config"
    cp -a "$source" "$1/src"
    cd "$1/src/xen"
    logged "$1/log" make defconfig
    compile "$1"
    rm -rf "$1/src"
}

build() {
    local out=$1/xen patch
    say "Building Xen"
    cp -a "$source" "$1/src"
    for patch in "$INPUTS"/*.patch; do
        logged "$1/log" patch --strip 1 --directory "$1/src" --input "$patch"
    done

    cd "$1/src/xen"
    export XEN_WHOAMI=xoar XEN_DOMAIN=xoar XEN_BUILD_HOST=xoar XEN_VENDORVERSION=-xoar
    sed "${XEN_DEBUG:+s/^# CONFIG_DEBUG is not set/CONFIG_DEBUG=y/}" "$INPUTS/xen.config" >xen.config
    cp xen.config .config
    logged "$1/log" make olddefconfig
    check_kconfig xen.config
    compile "$1"

    mkdir -p "$out/flask"
    cp xen.gz xen-syms "$out"
    cp -r include/public "$out"
    cp xsm/flask/policy/{access_vectors,security_classes,initial_sids} "$out/flask"
    rm -rf "$1/src"
}

key=$(hash_inputs "$0" "$INPUTS/xen.config" "$INPUTS"/*.patch <<<"$source ${XEN_DEBUG:-}")
folder=$(cached xen "$key" build)
if [ "${1:-}" = --lines ]; then
    default=$(cached xen-default "$(hash_inputs "$0" <<<"$source")" build_default)
    printf 'xoar %s\ndefault %s\n' "$(cat "$folder/lines")" "$(cat "$default/lines")"
else
    install_part xen "$key" "$folder"
fi

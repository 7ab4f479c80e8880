#!/usr/bin/env bash
# Builds the hypervisor into out/parts/xen: xen.gz, its symbols, its public headers, and the
# definitions that a FLASK policy for it starts from. XEN_DEBUG=1 turns Xen's assertions on.
# XEN_SOURCE names a Xen tree to build in place of Debian's, with or without our patches in it.
# With --lines, prints instead how many lines it compiles, and how many Xen's default config does.
# With --intel-lab, writes out/parts/intel-lab instead: a Xen that boots with no IOMMU, which is for
# tests alone, and Debian's own build to compare it with.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

INPUTS=$ROOT/xen-patches
# shellcheck source=xen-patches/source.conf
. "$INPUTS/source.conf"

if [ -n "${XEN_SOURCE:-}" ]; then
    [ -f "$XEN_SOURCE/xen/Rules.mk" ] || die "XEN_SOURCE: $XEN_SOURCE is not the top of a Xen tree"
    source=$(realpath "$XEN_SOURCE")
    version=local-$(cd "$source" && find xen -type f -print0 | sort -z | xargs -0 sha256sum | hash_inputs)
else
    source=$("$ROOT/scripts/xen-source.sh")
    version=$(cat "$source/../version")
fi
if [ "$version" != "$XEN_TESTED" ]; then
    say "Xen's source is $version, and the tested one is $XEN_TESTED; run 'make test' before you rely on it"
    version+=' (not the tested one)'
fi

# Builds the configured tree in the current folder. Into $1/lines it counts every C and assembly
# file that the compiler has read for the hypervisor, also where one includes another.
compile() {
    logged "$1/log" make -j "$JOBS"
    find . -name '.*.o.cmd' -not -path './tools/*' -not -name '.*xen[-.][se][yf]*' -exec cat {} + |
        sed -nE 's/^(source_.* := |  )([^ ]+\.[cS])( \\)?$/\2/p' | xargs realpath | sort -u |
        xargs cat | wc -l >"$1/lines"
}

build_default() {
    say "Building Xen with its default config"
    cp -a "$debian" "$1/src"
    cd "$1/src/xen"
    logged "$1/log" make defconfig
    compile "$1"
    rm -rf "$1/src"
}

# Configures the tree in the current folder as the file xen.config there says.
configure() {
    export XEN_WHOAMI=xoar XEN_DOMAIN=xoar XEN_BUILD_HOST=xoar XEN_VENDORVERSION=-xoar DEB_VERSION=$version
    cp xen.config .config
    logged "$1/log" make olddefconfig
    check_kconfig xen.config
}

# The objects stay in the cache, for build_intel_lab.
build() {
    local out=$1/xen
    say "Building Xen"
    cp -a "$source" "$1/src"
    [ -d "$1/src/xen/arch/x86/xoar" ] || logged "$1/log" "$ROOT/scripts/xen-patches.sh" apply "$1/src"

    cd "$1/src/xen"
    # Xen answers XENVER_changeset with this, and `xoar info` shows it.
    echo "$version" >../.scmversion
    sed "${XEN_DEBUG:+s/^# CONFIG_DEBUG is not set/CONFIG_DEBUG=y/}" "$INPUTS/xen.config" >xen.config
    configure "$1"
    compile "$1"

    mkdir -p "$out/flask"
    cp xen.gz xen-syms "$out"
    cp -r include/public "$out"
    cp xsm/flask/policy/{access_vectors,security_classes,initial_sids} "$out/flask"
}

build_intel_lab() {
    local out=$1/intel-lab
    say "Building the Intel lab's Xen"
    cp -a "$built/src" "$1/src"
    cd "$1/src/xen"
    sed -i '/CONFIG_XOAR_INTEL_LAB/d' xen.config
    echo CONFIG_XOAR_INTEL_LAB=y >>xen.config
    configure "$1"
    # Left to itself, the build forgets the old config first, and then compiles every file again.
    logged "$1/log" make syncconfig
    logged "$1/log" make -j "$JOBS"

    mkdir "$out"
    cp xen.gz xen-syms "$out"
    cp "$debian/../stock-xen.gz" "$out"
    rm -rf "$1/src"
}

key=$(hash_inputs "$0" "$INPUTS/xen.config" "$INPUTS"/*.patch <<<"$version ${XEN_DEBUG:-}")
built=$(cached xen "$key" build)
case ${1:-} in
--lines)
    debian=$("$ROOT/scripts/xen-source.sh")
    default=$(cached xen-default "$(hash_inputs "$0" <<<"$debian")" build_default)
    printf 'xoar %s\ndefault %s\n' "$(cat "$built/lines")" "$(cat "$default/lines")"
    ;;
--intel-lab)
    debian=$("$ROOT/scripts/xen-source.sh")
    lab=$(cached intel-lab "$key" build_intel_lab)
    install_part intel-lab "$key" "$lab"
    ;;
*) install_part xen "$key" "$built" ;;
esac

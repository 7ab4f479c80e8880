#!/usr/bin/env bash
# Usage: build-linux.sh [smp] [drivers]
# Builds the kernel of the Linux service VMs into out/parts/linux: vmlinux, and in modules/ the
# drivers that the lab needs. `drivers` adds all-modules/, which has those of drivers.config too.
# With `smp` it builds out/parts/linux-smp instead, the kernel of VMs with several vCPUs.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

INPUTS=$ROOT/service-vms/linux
NAME=linux
KERNEL_CONFIGS=("$INPUTS/kernel.config")
if [ "${1:-}" = smp ]; then
    NAME=linux-smp
    KERNEL_CONFIGS+=("$INPUTS/smp.config")
    shift
fi
CONFIGS=("${KERNEL_CONFIGS[@]}" "$INPUTS/drivers.config")
TARBALL=/usr/src/linux-source-6.1.tar.xz
version=$(dpkg-query --show --showformat '${Version}' linux-source-6.1)

# One work tree serves every build from the same source, so a change of config or patches
# recompiles only what it touches.
unpack() {
    say "Unpacking Linux $version"
    tar --extract --file "$TARBALL" --directory "$1" --strip-components 1
    mkdir "$1/applied"
}

# Takes the last build's patches out of the tree, and puts the present ones in.
update_patches() {
    local patch
    while read -r patch; do
        patch --quiet --strip 1 --reverse <"applied/$patch"
        rm "applied/$patch"
    done < <(find applied -type f -printf '%f\n' | sort --reverse)
    for patch in "$INPUTS"/patches/*.patch; do
        patch --quiet --strip 1 --forward --dry-run <"$patch" ||
            die "$patch does not apply to Linux $version"
        patch --quiet --strip 1 --no-backup-if-mismatch <"$patch"
        cp "$patch" applied/
    done
}

# configure LOG FILE...: makes .config from tinyconfig and the files.
configure() {
    local log=$1 file
    shift
    logged "$log" make tinyconfig
    logged "$log" scripts/kconfig/merge_config.sh -m .config "$@"
    logged "$log" make olddefconfig
    for file; do check_kconfig "$file"; done
}

enter_tree() {
    local tree
    tree=$(cached "$NAME-tree" "$(hash_inputs <<<"$version")" unpack)
    cd "$tree"
    update_patches
    export KBUILD_BUILD_USER=xoar KBUILD_BUILD_HOST=xoar KBUILD_BUILD_VERSION=1
}

# compile FOLDER DESTINATION [VARIABLE=...]: builds the kernel, and puts its modules in place.
compile() {
    local folder=$1 modules=$2
    shift 2
    logged "$folder/log" make -j "$JOBS" "$@" vmlinux modules
    logged "$folder/log" make "$@" modules_install INSTALL_MOD_PATH="$folder/install" \
        INSTALL_MOD_STRIP=1
    mkdir -p "$(dirname "$modules")"
    mv "$folder"/install/lib/modules/* "$modules"
    rm -rf "$folder/install" "$modules"/{build,source}
}

exports() { awk '$3 == "vmlinux" { print $2 }' Module.symvers | sort; }

build_kernel() {
    local needed later
    enter_tree
    say "Building Linux $version as $NAME"
    configure "$1/log" "${KERNEL_CONFIGS[@]}"
    needed=$(grep '=m$' .config)
    configure "$1/log" "${CONFIGS[@]}"
    # An option that is empty on make's command line leaves its module out.
    mapfile -t later < <(grep '=m$' .config | grep -vxF "$needed" | sed 's/m$//')
    compile "$1" "$1/$NAME/modules" "${later[@]}"
    strip -o "$1/$NAME/vmlinux" vmlinux
    exports >"$1/exports"
}

build_drivers() {
    enter_tree
    say "Building the drivers of server hardware"
    configure "$1/log" "${CONFIGS[@]}"
    compile "$1" "$1/$NAME/all-modules"
    exports | diff "$kernel/exports" - ||
        die "a driver adds to vmlinux; move the option that does so to kernel.config"
}

key=$(hash_inputs "$0" "${CONFIGS[@]}" "$INPUTS"/patches/*.patch <<<"$version")
kernel=$(cached "$NAME" "$key" build_kernel)
install_part "$NAME" "$key" "$kernel"
if [ "${1:-}" = drivers ]; then
    # The same name takes the same lock, which guards the tree.
    drivers=$(cached "$NAME" "$key-drivers" build_drivers)
    install_part "$NAME/all-modules" "$key" "$drivers"
fi

#!/usr/bin/env bash
# Builds the kernel of the Linux service VMs into out/parts/linux: vmlinux and modules/.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

INPUTS=$ROOT/service-vms/linux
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

build() {
    local tree log=$1/log
    tree=$(cached linux-tree "$(hash_inputs <<<"$version")" unpack)
    cd "$tree"
    update_patches
    say "Building Linux $version"
    export KBUILD_BUILD_USER=xoar KBUILD_BUILD_HOST=xoar KBUILD_BUILD_VERSION=1
    logged "$log" make tinyconfig
    logged "$log" scripts/kconfig/merge_config.sh -m .config "$INPUTS/kernel.config"
    logged "$log" make olddefconfig
    check_kconfig "$INPUTS/kernel.config"
    logged "$log" make -j "$JOBS" vmlinux modules
    logged "$log" make modules_install INSTALL_MOD_PATH="$1/install" INSTALL_MOD_STRIP=1
    mkdir "$1/linux"
    strip -o "$1/linux/vmlinux" vmlinux
    mv "$1"/install/lib/modules/* "$1/linux/modules"
    rm -rf "$1/install" "$1"/linux/modules/{build,source}
}

key=$(hash_inputs "$0" "$INPUTS/kernel.config" "$INPUTS"/patches/*.patch <<<"$version")
folder=$(cached linux "$key" build)
install_part linux "$key" "$folder"

#!/usr/bin/env bash
# Builds the benchmarks' guest into out/parts/bench. PROFILE=paper puts all of Linux in it.
#   disk    a root filesystem with Postmark, wget, Apache, a compiler and /linux
#   linux   a part of Linux with its Makefile, a list of its `objects` and their `sums`
# shellcheck source=tests/guest/lib.sh
. "$(dirname "$0")/../../guest/lib.sh"

HERE=$ROOT/tests/bench/guest
PROGRAMS=(/usr/bin/{postmark,wget,make,gcc,as} "$(gcc -print-prog-name=cc1)" /usr/sbin/apache2
    /usr/lib/apache2/modules/mod_{mpm_event,authz_core}.so "$PARTS"/bin/{xenstore-reader,gap-timer})
if [ "${PROFILE:-}" = paper ]; then
    CONFIG=defconfig TARGETS=(vmlinux) DISK=8G
else
    CONFIG=tinyconfig TARGETS=(lib/{ctype,sort,list_sort}.o) DISK=256M
fi

# Kbuild says how each object is compiled and from which files, so the guest needs no more than those.
build_linux() {
    local object record
    say "Preparing the part of Linux that the guest compiles"
    mkdir "$1"/{tree,linux}
    cd "$1/tree"
    tar --extract --file /usr/src/linux-source-6.1.tar.xz --strip-components 1
    logged "$1/log" make "$CONFIG"
    logged "$1/log" make -j "$JOBS" "${TARGETS[@]}"
    if [ "${TARGETS[0]}" = vmlinux ]; then
        ar t vmlinux.a | while read -r object; do [ ! -f "${object%.o}.c" ] || echo "$object"; done
    else
        printf '%s\n' "${TARGETS[@]}"
    fi >../linux/objects
    while read -r object; do
        record=$(dirname "$object")/.$(basename "$object").cmd
        printf '%s:\n\t@%s\n' "$object" "$(sed -E '1!d; s/^[^ ]* := //; s/ *;.*//' "$record")" >>../linux/Makefile
        sed -nE 's/^source_.* := //p; s/^ +([^ $]+) \\$/\1/p' "$record"
    done <../linux/objects | sort -u | xargs cp --parents --target-directory ../linux
    # Kbuild leaves this one out of its lists.
    cp --parents include/generated/autoconf.h ../linux
    cp -r ../linux ../reference
    cd ../reference
    logged "$1/log" xargs --arg-file objects make -j "$JOBS"
    xargs --arg-file objects md5sum >../linux/sums
    cd ..
    rm -rf tree reference
}

build() {
    say "Building the benchmarks' guest"
    cd "$1"
    mkdir bench
    make_root root "$cloud" nfsv3
    "$GUEST/pack.sh" root "${PROGRAMS[@]}" >/dev/null
    # Apache's threads load this when they end.
    cp "$(gcc -print-file-name=libgcc_s.so.1)" root/lib/x86_64-linux-gnu/
    ln -s ../bin/busybox root/sbin/init
    cp -r "$HERE/root/." "$linux/linux" root
    mkdir root/www
    head --bytes 10240 /usr/share/common-licenses/GPL-2 >root/www/page
    make_ext4 bench/disk "$DISK" -b 4096 -i 4096 -d root
    mv root/linux bench
    rm -r root
}

"$ROOT/scripts/build-rust.sh" linux xenstore-reader packet-flood gap-timer
cloud=$(debian_kernel linux-image-cloud-amd64)
versions=$(dpkg-query --show linux-source-6.1 gcc-12 binutils)
linux=$(cached bench-linux "$(hash_inputs <<<"$versions $CONFIG ${TARGETS[*]} $(declare -f build_linux)")" build_linux)
mapfile -t files < <(find "$HERE" "$GUEST/root" -type f | sort)
key=$(hash_inputs "${files[@]}" /bin/busybox "${PROGRAMS[@]}" <<<"$cloud $linux")
install_part bench "$key" "$(cached bench-guest "$key" build)"

#!/usr/bin/env bash
# Usage: pack.sh FOLDER PROGRAM...
# Copies the programs into FOLDER/bin, with the libraries they load, and prints FOLDER as a cpio
# archive. Linux unpacks several archives in a row, so one of these can be appended to an initrd.
set -euo pipefail

root=$1
shift
for program in "$@"; do
    install -D "$program" "$root/bin/$(basename "$program")"
    # ldd fails on a static program, which needs nothing.
    libraries=$(ldd "$program" 2>/dev/null) || continue
    if grep 'not found' <<<"$libraries" >&2; then
        echo "error: $program needs a library that is not installed" >&2
        exit 1
    fi
    sed -nE 's|.*[[:space:]](/[^ ]+) \(0x.*|\1|p' <<<"$libraries" | while read -r library; do
        install -D "$library" "$root/lib/x86_64-linux-gnu/$(basename "$library")"
    done
    mkdir -p "$root/lib64"
    ln -sf ../lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 "$root/lib64/"
done
cd "$root"
find . -mindepth 1 | sort | cpio --quiet --create --format newc --owner 0:0

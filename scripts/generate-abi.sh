#!/usr/bin/env bash
# Usage: generate-abi.sh PUBLIC_HEADERS
# Prints the Rust bindings of Xen's patched public headers, as kept in lib/xen-abi/src/sys.rs.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

allow=()
while read -r kind pattern; do
    case $kind in
    type | var) allow+=("--allowlist-$kind" "$pattern") ;;
    esac
done <"$ROOT/lib/xen-abi/allowlist"

bindgen "$ROOT/lib/xen-abi/headers.h" "${allow[@]}" --use-core --ctypes-prefix core::ffi \
    --with-derive-default --no-layout-tests --no-doc-comments --no-prepend-enum-name \
    --rustfmt-configuration-file "$ROOT/rustfmt.toml" -- -iquote "$1" | rustfmt --edition 2024

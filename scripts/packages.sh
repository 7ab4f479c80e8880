#!/usr/bin/env bash
# Installs whichever of the Debian packages in packages.txt are missing.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

command -v cargo >/dev/null || die "Rust is missing; install the stable toolchain with rustup"
command -v dpkg-query >/dev/null || die "the build needs Debian 12"

missing=()
while read -r package; do
    status=$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) || true
    [ "$status" = installed ] || missing+=("$package")
done < <(grep '^[a-z0-9]' "$ROOT/scripts/packages.txt")
[ "${#missing[@]}" -gt 0 ] || exit 0

as_root=(env)
[ "$(id -u)" = 0 ] || as_root=(sudo)
say "Installing ${missing[*]}"
log=$CACHE/packages.log
: >"$log"
# An unreachable third-party repository fails the update, yet need not stop the install.
"${as_root[@]}" apt-get update >>"$log" 2>&1 || true
logged "$log" "${as_root[@]}" DEBIAN_FRONTEND=noninteractive \
    apt-get install --yes --no-install-recommends "${missing[@]}"

#!/usr/bin/env bash
# Usage: deb.sh PROGRAM...
# Packs what install.sh installs into out/xoar_VERSION_amd64.deb. MAINTAINER names who has built it.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../scripts/lib.sh"

umask 022
version=$("$PARTS/bin/xoar" --version | cut -d' ' -f2)
maintainer=${MAINTAINER:-Xoar <xoar@example.org>}
tree=$(mktemp --directory)
trap 'rm -rf "$tree"' EXIT
chmod 755 "$tree"

"$ROOT/packaging/install.sh" "$tree/usr" "$@"
cd "$tree"
install -D --mode 644 "$ROOT/packaging/lintian-overrides" usr/share/lintian/overrides/xoar
printf 'xoar (%s) unstable; urgency=medium\n\n  * Built from source.\n\n -- %s  %s\n' \
    "$version" "$maintainer" "$(date --rfc-email)" >usr/share/doc/xoar/changelog
gzip -9 --no-name usr/share/doc/xoar/changelog usr/share/man/man1/*

mkdir DEBIAN
find usr -type f -print0 | sort --zero-terminated | xargs --null md5sum >DEBIAN/md5sums
{
    cat "$ROOT/packaging/control"
    printf 'Version: %s\nMaintainer: %s\n' "$version" "$maintainer"
    printf 'Installed-Size: %s\n' "$(du --summarize --apparent-size usr | cut -f1)"
} >DEBIAN/control
rm -f "$ROOT"/out/xoar_*_amd64.deb
dpkg-deb --root-owner-group -Zgzip --build . "$ROOT/out/xoar_${version}_amd64.deb"

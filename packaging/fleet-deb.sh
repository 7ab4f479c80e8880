#!/usr/bin/env bash
# Packs the fleet's controller, its unit and its manifests into out/xoar-fleet_VERSION_amd64.deb.
# MAINTAINER names who has built it.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../scripts/lib.sh"

umask 022
cd "$ROOT"
version=$(out/bin/xoar-fleet --version | cut -d' ' -f2)
tree=$(mktemp --directory)
trap 'rm -rf "$tree"' EXIT
chmod 755 "$tree"

put() { install -D --mode 644 --target-directory "$tree/$1" "${@:2}"; }
install -D --target-directory "$tree/usr/bin" out/bin/xoar-fleet
install -d --mode 700 "$tree/etc/xoar-fleet"
put lib/systemd/system packaging/xoar-fleet.service
put usr/share/xoar-fleet configs/fleet/*.yaml
put usr/share/doc/xoar-fleet docs/fleet.md packaging/copyright LICENSE-MIT

mkdir "$tree/DEBIAN"
cat >"$tree/DEBIAN/control" <<END
Package: xoar-fleet
Version: $version
Architecture: amd64
Maintainer: ${MAINTAINER:-Xoar <xoar@example.org>}
Installed-Size: $(du --summarize --apparent-size "$tree" | cut -f1)
Section: admin
Priority: optional
Depends: ca-certificates, libc6 (>= 2.36), libgcc-s1
Suggests: xoar
Description: run a fleet of Xoar hosts under Kubernetes
 This controller presents each host's backends as Nodes, makes the guests that
 the scheduler has placed, and migrates them when a Node is drained.
END
rm -f out/xoar-fleet_*_amd64.deb
dpkg-deb --root-owner-group -Zgzip --build "$tree" "out/xoar-fleet_${version}_amd64.deb"

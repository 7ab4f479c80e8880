#!/usr/bin/env bash
# Puts Debian's prometheus and promtool into out/parts/prometheus.
# The package is only unpacked: installing it would start a server.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../../../scripts/lib.sh"

version=$(apt-cache show --no-all-versions prometheus 2>/dev/null | sed -n 's/^Version: //p') || true
[ -n "$version" ] || die "apt knows no package prometheus; run apt-get update"
package=prometheus=$version
folder=$(cached prometheus "$(hash_inputs /dev/null <<<"$package")" unpack_package)
for program in prometheus promtool; do
    publish "$folder/usr/bin/$program" "$PARTS/prometheus/$program"
done

#!/usr/bin/env bash
# Usage: install.sh FOLDER PROGRAM...
# Installs the command, the built parts with the named service programs, the ready configs and the
# manual below FOLDER. The command finds all of it from its own path, so the folder can be moved.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../scripts/lib.sh"

umask 022
prefix=$(realpath --canonicalize-missing "$1")
shift
xoar=$PARTS/bin/xoar

# put FOLDER FILE...: copies files, with their paths, to a folder below the prefix.
put() {
    mkdir -p "$prefix/$1"
    cp --recursive --parents --no-preserve=mode --target-directory "$prefix/$1" "${@:2}"
}

# complete_in SHELL FILE
complete_in() { "$xoar" completions "$1" | install -D --mode 644 /dev/stdin "$prefix/share/$2"; }

install -D "$xoar" "$prefix/bin/xoar"

# Modules of an earlier kernel must not stay.
rm -rf "$prefix"/lib/xoar/linux{,-smp}
cd "$PARTS"
folders=(xen/{xen.gz,flask} linux firmware)
[ ! -d linux-smp ] || folders+=(linux-smp)
[ ! -d microcode ] || folders+=(microcode)
mapfile -t files < <(find "${folders[@]}" -type f \
    \( -name modules.dep -o -name modules.alias -o ! -name 'modules.*' ! -name key \))
put lib/xoar "${files[@]}" "${@/#/bin/}"

cd "$ROOT"
put share/xoar configs/hosts configs/prometheus
put share/doc/xoar README.md CHANGELOG.md docs LICENSE-MIT
install --mode 644 packaging/copyright "$prefix/share/doc/xoar/"
mkdir -p "$prefix/share/man/man1"
"$xoar" manual "$prefix/share/man/man1" >/dev/null
complete_in bash bash-completion/completions/xoar
complete_in zsh zsh/vendor-completions/_xoar
complete_in fish fish/vendor_completions.d/xoar.fish

# shellcheck shell=bash
# Shared by the build scripts: paths, messages and the build cache.

set -euo pipefail
shopt -s inherit_errexit

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
CACHE=${XOAR_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/xoar}
PARTS=$ROOT/out/parts
JOBS=${JOBS:-$(nproc)}
mkdir -p "$CACHE" "$PARTS"

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# Prints a short key for the contents of the given files and standard input.
hash_inputs() { cat "$@" - | sha256sum | cut -c1-16; }

# Runs a command with its output in the log file $1, and shows the end of the log if it fails.
logged() {
    local log=$1
    shift
    "$@" >>"$log" 2>&1 || {
        tail -n 40 "$log" >&2
        die "'$*' failed; the whole log is in $log"
    }
}

# cached NAME KEY BUILD: prints the cache folder of NAME for KEY. If there is none yet, it runs
# `BUILD FOLDER` first. A folder appears only when its build has succeeded.
cached() {
    local folder=$CACHE/$1-$2
    (
        flock 9
        if [ ! -d "$folder" ]; then
            rm -rf "$folder.new"
            mkdir "$folder.new"
            "$3" "$folder.new" >&2
            mv "$folder.new" "$folder"
        fi
    ) 9>"$CACHE/$1.lock"
    printf '%s\n' "$folder"
}

# Copies the file $1 to $2 in one step, so that a reader never sees half of it.
publish() {
    cmp -s "$1" "$2" && return
    mkdir -p "$(dirname "$2")"
    cp "$1" "$2.$$"
    mv "$2.$$" "$2"
}

# install_part NAME KEY FOLDER: makes out/parts/NAME a copy of FOLDER/NAME, unless it is one already.
install_part() {
    [ "$(cat "$PARTS/$1/key" 2>/dev/null)" != "$2" ] || return 0
    rm -rf "${PARTS:?}/$1"
    cp -r "$3/$1" "$PARTS/$1"
    echo "$2" >"$PARTS/$1/key"
}

# Fails unless each option in the file $1 has taken effect in ./.config.
check_kconfig() {
    local line name=${1##*/}
    while read -r line; do
        case $line in
        CONFIG_*) grep -qxF "$line" .config ;;
        '# CONFIG_'*) ! grep -q "^$(cut -d' ' -f2 <<<"$line")=" .config ;;
        esac || die "$name: '$line' did not take effect"
    done <"$1"
}

# Prints a folder with the files of Debian 12's xen-utils, in the version of the installed libraries.
# It is only unpacked: installing it would add services.
xen_utils() {
    local package
    package=xen-utils-4.17=$(dpkg-query --show --showformat '${Version}' libxen-dev)
    cached xen-utils "$(hash_inputs /dev/null <<<"$package")" unpack_package
}

# Unpacks $package into the folder $1.
unpack_package() {
    (cd "$1" && logged log apt-get download "$package" && dpkg-deb --extract ./*.deb . && rm ./*.deb)
}

# Prints a TCP port of the loopback that nothing listens on.
free_port() { python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'; }

# Prints the programs that Cargo's JSON messages on standard input name.
executables() { sed -nE 's/.*"executable":"([^"]+)".*/\1/p'; }

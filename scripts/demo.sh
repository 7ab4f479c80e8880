#!/usr/bin/env bash
# The main job: boots a host with no dom0, and has Debian's kernel download a file to its disk
# while both driver VMs restart. It uses a state folder of its own, and leaves nothing running.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

MIB=16
XOAR=${XOAR_PARTS:-$PARTS}/bin/xoar
WORK=${1:-$ROOT/out/demo}
export XOAR_HOME=$WORK/home
unset XOAR_CONTEXT
helpers=()

# Shows a command, and runs it.
xoar() {
    printf '$ xoar %s\n' "$*" >&2
    "$XOAR" "$@"
}

finish() {
    local status=$?
    trap - EXIT
    # Without its flag a download in progress would hold the web server's child.
    touch "$WORK/restarted"
    [ "${#helpers[@]}" = 0 ] || kill "${helpers[@]}" 2>/dev/null || true
    exec 3>&- 4>&-
    wait
    [ "$status" = 0 ] || echo "The demo failed; the serial log is $XOAR_HOME/lab/serial.log" >&2
    exit "$status"
}

# The lab is attached to descriptor 3, so it ends with this script however that ends.
boot() {
    mkfifo "$WORK/lab.in" "$WORK/lab.out"
    xoar lab up --attached configs/hosts/public-cloud <"$WORK/lab.in" >"$WORK/lab.out" &
    exec 3>"$WORK/lab.in"
    head -n 1 "$WORK/lab.out" | grep ' is ready'
}

has_listener() { [[ $(busybox netstat -ltn 2>/dev/null) == *":$1 "* ]]; }

# Serves the file's second half only after the restarts, so that they always fall in mid-download.
serve() {
    local port
    mkdir -p "$WORK/www/cgi-bin"
    head -c "${MIB}M" /dev/urandom >"$WORK/file"
    cat >"$WORK/www/cgi-bin/file" <<END
#!/bin/sh
printf 'Content-Length: $((MIB << 20))\r\n\r\n'
head -c $((MIB << 19)) ../../file
timeout 900 sh -c 'until [ -e ../../restarted ]; do sleep 0.2; done'
tail -c $((MIB << 19)) ../../file
END
    chmod +x "$WORK/www/cgi-bin/file"
    for port in $(shuf -i 20000-30000 -n 20); do
        ! has_listener "$port" || continue
        busybox httpd -f -p "127.0.0.1:$port" -h "$WORK/www" 3>&- 2>/dev/null &
        # A server that cannot have its port ends at once.
        while kill -0 $! 2>/dev/null && ! has_listener "$port"; do sleep 0.1; done
        if kill -0 $! 2>/dev/null; then
            helpers+=($!)
            xoar lab forward 80 "$port"
            return
        fi
    done
    die "found no free port for the web server"
}

await() { "$XOAR" wait demo --for "$1" --timeout 300; }

cd "$ROOT"
[ ! -e "$WORK" ] || [ -e "$WORK/lab.in" ] || die "$WORK exists, and is not an earlier demo's"
rm -rf "$WORK"
mkdir -p "$WORK"
trap finish EXIT
trap 'exit 130' INT TERM

say "Booting a Xen host with no dom0"
boot
xoar list --services

say "Serving $MIB MiB of random bytes on loopback"
serve
expected=$(sha256sum <"$WORK/file" | cut -d' ' -f1)

say "Creating a guest with Debian's unmodified kernel"
xoar create configs/guests/demo.cfg
xoar list
mkfifo "$WORK/keys"
# The shell's prompt asks the terminal a question, whose answer nobody would read.
"$XOAR" console demo <"$WORK/keys" > >(sed -u '/^\/ # /d; s/\r//g' 3>&-) 3>&- &
helpers+=($!)
exec 4>"$WORK/keys"
await 'guest: ready'
# The console echoes what is typed. Quotes keep the awaited words out of that echo.
echo 'stty -echo; PS1=; echo "guest: "listening' >&4
await 'guest: listening'

say "Downloading through NetBack to a disk on BlkBack"
cat >&4 <<'END'
uname -sr; grep /mnt /proc/mounts
set +m; rm -f /mnt/file; touch /mnt/file; wget -q -O /mnt/file http://10.0.2.2/cgi-bin/file &
until [ "$(stat -c %s /mnt/file)" -gt 1000000 ]; do sleep 0.1; done; echo "guest: downloading"
wait; umount /mnt && mount /dev/xvda /mnt && sha256sum /mnt/file; echo "guest: done"
END
await 'guest: downloading'

say "Restarting both driver VMs in mid-download"
xoar service restart netback
xoar service restart blkback
touch "$WORK/restarted"
await 'guest: done'
xoar service status

say "Shutting the guest down"
xoar shutdown --wait --timeout 300 demo
"$XOAR" console demo </dev/null | grep "^$expected  /mnt/file" >/dev/null ||
    die "the file on the guest's disk is not the server's, whose checksum is $expected"
say "The checksum on the guest's disk matches the server's: $expected"

say "Powering the host off"
xoar lab down

say "Asking the audit log, with the host off, which guests depended on NetBack"
xoar audit exposed netback

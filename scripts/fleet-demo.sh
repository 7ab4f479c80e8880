#!/usr/bin/env bash
# Usage: fleet-demo.sh [--power-cut]
# Runs three Guests on two lab hosts under a real Kubernetes, drains one host while a guest
# downloads, and asks the audit log where that guest has been. With --power-cut it then cuts a
# host's power, as `make soak` does. It uses a state folder of its own, and leaves nothing running.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

BLOCKS=256
WORK=$ROOT/out/fleet-demo
GUESTS=(blue/web red/shop red/cache)
export XOAR_HOME=$WORK/home XOAR_LAB_CPUS=${XOAR_LAB_CPUS:-1}
export KUBECONFIG=$WORK/cluster/admin.conf KUBECACHEDIR=$WORK/cluster/cache
export PATH=$WORK/cluster:$ROOT/out/bin:$PATH
unset XOAR_CONTEXT
helpers=()

show() {
    printf '$ %s\n' "$*" >&2
    "$@"
}

finish() {
    local status=$?
    trap - EXIT
    touch "$WORK/drained"
    [ "${#helpers[@]}" = 0 ] || kill "${helpers[@]}" 2>/dev/null || true
    if [ "$status" != 0 ]; then
        kubectl get hosts,guests --all-namespaces --output wide --request-timeout 10s >&2 || true
        echo "The demo failed; the controller's log is $WORK/controller.log" >&2
    fi
    exec 3>&-
    wait
    exit "$status"
}

# attach COMMAND...: returns once it says that it is ready. It reads a pipe that only this script
# holds open, and so ends with this script however that ends.
attach() {
    local said
    said=$(mktemp "$WORK/said.XXXXXX")
    show "$@" <"$WORK/lifeline" >"$said" 3>&- &
    until grep ' is ready' "$said"; do
        kill -0 $! 2>/dev/null || die "'$*' has failed"
        sleep 0.5
    done
}

# await WHAT COMMAND...
await() {
    local deadline=$((SECONDS + 900))
    until "${@:2}" >/dev/null 2>&1; do
        [ "$SECONDS" -lt "$deadline" ] || die "waited in vain for $1"
        sleep 2
    done
}

# field NAMESPACE/GUEST PATH
field() { kubectl get guest --namespace "${1%/*}" "${1#*/}" --output "jsonpath={$2}"; }
says() { [ "$(field "$1" '.status.conditions[0].reason')" = "$2" ]; }
runs() { says "$1" Running && [ -n "$(field "$1" .status.address)" ]; }
vm() { echo "${1/\//_}_$(field "$1" .metadata.uid | cut -c1-8)"; }

# on GUEST COMMAND ARGUMENT...: runs an administrator's command on a Guest's VM. Each Host has the
# name of its context.
on() { XOAR_CONTEXT=$(field "$1" .status.place.host) xoar "$2" "$(vm "$1")" "${@:3}"; }

# type_in GUEST MARK LINE: types a line into the guest's shell, and waits until that has run.
type_in() {
    local host name
    host=$(field "$1" .status.place.host) name=$(vm "$1")
    # The console echoes what is typed. Quotes keep the awaited words out of that echo.
    XOAR_CONTEXT=$host xoar console "$name" <<<"$3; echo \"guest: \"$2" >/dev/null 2>&1 3>&- &
    helpers+=($!)
    on "$1" wait --for "guest: $2" --timeout 600 >/dev/null
    kill "${helpers[-1]}"
    unset 'helpers[-1]'
}

# count CONTEXT list|"volume list" PATTERN
count() {
    local listed
    # shellcheck disable=SC2086
    listed=$(XOAR_CONTEXT=$1 xoar $2)
    grep -c "$3" <<<"$listed" || true
}

require_one_copy_of_each() {
    local guest name
    for guest in "${GUESTS[@]}"; do
        name=$(vm "$guest")
        [ $(($(count lab-1 list "^$name ") + $(count lab-2 list "^$name "))) = 1 ] ||
            die "$guest does not have exactly one VM"
    done
}

require_checksum() {
    type_in blue/web "$1" 'sha256sum /mnt/file'
    on blue/web logs | grep "^$(sha256sum <"$WORK/file" | cut -d' ' -f1)  /mnt/file" ||
        die "the file on the guest's disk is not the server's"
}

# The download trickles until the drain is over, so that it is always under way during the move.
serve() {
    mkdir -p "$WORK/www/cgi-bin"
    cp "$PARTS"/guest/{vmlinuz,initrd} "$WORK/www/"
    qemu-img convert -f raw -O qcow2 "$PARTS/guest/demo-disk" "$WORK/www/disk.qcow2"
    head -c $((BLOCKS << 14)) /dev/urandom >"$WORK/file"
    cat >"$WORK/www/cgi-bin/file" <<END
#!/bin/sh
printf 'Content-Length: $((BLOCKS << 14))\r\n\r\n'
for block in \$(seq 0 $((BLOCKS - 1))); do
    dd if=../../file bs=16K skip=\$block count=1 status=none || exit
    [ -e ../../drained ] || sleep 4
done
END
    chmod +x "$WORK/www/cgi-bin/file"
    port=$(free_port)
    busybox httpd -f -p "127.0.0.1:$port" -h "$WORK/www" 3>&- &
    helpers+=($!)
    show xoar lab forward 80 "$port"
}

served() { echo "url: 'http://127.0.0.1:$port/$1', sha256: '$(sha256sum <"$WORK/www/$1" | cut -d' ' -f1)'"; }

add_hosts() {
    local host
    show xoar credential issue fleet "$WORK/operator" --operator
    show kubectl create secret generic lab --namespace xoar-system --from-file "$WORK/operator"
    for host in lab-1 lab-2; do
        kubectl apply --filename - <<END
apiVersion: fleet.xoar/v1
kind: Host
metadata: {name: $host}
spec: {address: "$(xoar context list | grep -w "$host" | grep -o '127\.0\.0\.1:[0-9]*')", secret: lab}
END
    done
    kubectl apply --filename - <<END
apiVersion: fleet.xoar/v1
kind: Image
metadata: {name: demo}
spec: {
  $(served disk.qcow2), format: qcow2,
  kernel: {$(served vmlinuz)},
  ramdisk: {$(served initrd)},
  cmdline: "$(sed -n 's/^extra *= "\(.*\)"/\1/p' configs/guests/demo.cfg)",
}
END
    kubectl wait hosts --all --for 'jsonpath={.status.state}=Ready' --timeout 300s
    show kubectl get nodes --selector fleet.xoar/host
}

cut_power() {
    local host=$1 guest
    say "Cutting the power of $host, which has all three guests"
    show kubectl uncordon --selector fleet.xoar/host
    show xoar lab down --cut-power --host "${host#lab-}"
    for guest in "${GUESTS[@]}"; do await "$guest to miss its host" says "$guest" HostSilent; done
    show kubectl get guests --all-namespaces
    [ "$(count "$drained" list _)" = 0 ] || die "silence alone has started a guest"

    say "Saying that its power is off, so that the disposable Guest starts afresh"
    show kubectl taint nodes --selector "fleet.xoar/host=$host" node.kubernetes.io/out-of-service=nodeshutdown:NoExecute
    await "the disposable Guest" runs red/cache
    says blue/web HostOutOfService || die "blue/web does not wait for its disks"
    show kubectl get guests --all-namespaces

    say "Booting $host again"
    attach xoar lab up --attached --quick --hosts 2 --host "${host#lab-}" configs/hosts/fleet
    for guest in "${GUESTS[@]}"; do await "$guest to run again" runs "$guest"; done
    show kubectl get guests --all-namespaces
    require_one_copy_of_each
    on blue/web wait --for 'guest: ready' --timeout 600
    require_checksum rebooted

    say "Moving blue/web by its disks alone, after it has ended"
    on blue/web pause
    await "blue/web to be paused" says blue/web NotRunning
    kubectl delete pods --namespace xoar-system --selector "fleet.xoar/guest=$(field blue/web .metadata.uid)" --wait=false
    on blue/web destroy
    await "blue/web to run again" runs blue/web
    [ "$(field blue/web .status.place.host)" != "$host" ] || die "blue/web has not moved"
    require_one_copy_of_each
    on blue/web wait --for 'guest: ready' --timeout 600
    require_checksum carried
}

cd "$ROOT"
[[ $# = 0 || $* = --power-cut ]] || die "the only option is --power-cut"
scripts/kubernetes.sh
rm -rf "$WORK"
mkdir -p "$WORK"
mkfifo "$WORK/lifeline"
exec 3<>"$WORK/lifeline"
trap finish EXIT
trap 'exit 130' INT TERM

say "Starting Kubernetes, two Xen hosts and the controller"
attach scripts/kubernetes.sh "$WORK/cluster"
attach xoar lab up --attached --quick --hosts 2 configs/hosts/fleet
KUBECONFIG=$WORK/cluster/controller.conf setpriv --pdeathsig TERM \
    xoar-fleet --cache "$WORK/images" --listen 127.0.0.1:0 2>"$WORK/controller.log" 3>&- &
helpers+=($!)
serve
add_hosts

say "Applying three Guests in two namespaces"
show kubectl apply --filename configs/guests/fleet-demo.yaml
for guest in "${GUESTS[@]}"; do await "$guest to run" runs "$guest"; done
show kubectl get guests --all-namespaces --output wide

drained=$(field blue/web .status.place.host) netback=$(field blue/web .status.place.netback)
say "Draining $drained while blue/web downloads to its disk"
on blue/web wait --for 'guest: ready' --timeout 600
type_in blue/web downloading \
    'set +m; wget -q -O /mnt/file http://10.0.2.2/cgi-bin/file & until [ -s /mnt/file ]; do sleep 1; done'
show kubectl drain --selector "fleet.xoar/host=$drained" --timeout 900s
type_in blue/web unfinished 'pidof wget && echo "still "downloading'
on blue/web logs | grep '^still downloading' || die "the download did not outlast the move"
touch "$WORK/drained"
show kubectl get guests --all-namespaces --output wide
show kubectl events --namespace blue --for guest/web
[ "$(count "$drained" list _)" = 0 ] || die "$drained still has a guest"
require_one_copy_of_each
for guest in "${GUESTS[@]}"; do [ "$(field "$guest" .status.restarts)" = 0 ] || die "$guest was stopped"; done
type_in blue/web downloaded 'wait; umount /mnt && mount /dev/xvda /mnt; sync'
require_checksum moved
say "The checksum on the guest's disk matches the server's"

[ $# = 0 ] || cut_power "$(field blue/web .status.place.host)"

say "Deleting the Guests"
show kubectl delete guests --all --all-namespaces --timeout 600s
is_clean() { [ "$(count "$1" list _)$(count "$1" 'volume list' 'fleet-disk\|cloud-seed')$(count "$1" 'move list' _)" = 000 ]; }
for host in lab-1 lab-2; do await "$host to have nothing left" is_clean "$host"; done
kill "${helpers[@]}"
helpers=()
show xoar lab down

say "Asking the audit log, with the hosts off, where blue/web has been"
show xoar audit guest web --namespace blue | tee "$WORK/answer"
grep -q ' migrate ' "$WORK/answer" || die "the audit log lacks the migration"
show xoar audit guest web --namespace blue --services
say "Asking who, in any namespace, depended on the NetBack that blue/web began with"
show xoar audit exposed "$netback" --all-namespaces | tee "$WORK/answer"
grep -q 'blue .*web' "$WORK/answer" || die "the audit log does not show blue/web as exposed"

#!/usr/bin/env bash
# Usage: kubernetes.sh [FOLDER [SCHEDULER_OPTION...]]
# Runs a throwaway Kubernetes control plane on loopback, with the fleet's manifests applied. It
# prints a line once it is ready, and ends with its standard input. The new FOLDER then has kubectl,
# and the kubeconfigs admin.conf and controller.conf. With no FOLDER it only installs the programs.
# They come from conda-forge, unless XOAR_KUBERNETES names a folder that has them.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/conda.sh
. "$ROOT/scripts/conda.sh"

PACKAGES=(kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16)
PROGRAMS=(etcd kube-apiserver kube-controller-manager kube-scheduler kubectl)
CONTROLLERS=nodelifecycle,taint-eviction-controller,disruption,resourcequota,garbagecollector,podgc,namespace,serviceaccount

install_programs() {
    say "Installing ${PACKAGES[*]}"
    conda_install "$1" "$1/prefix" "${PACKAGES[@]}"
    mv "${PROGRAMS[@]/#/$1/prefix/bin/}" "$1"
    rm -rf "$1/prefix"
}

# start PROGRAM ARGUMENT...: it dies with this script, however that ends.
start() {
    setpriv --pdeathsig KILL "$bin/$1" "${@:2}" >"$1.log" 2>&1 </dev/null &
    echo $! >"$1.pid"
}

# kubeconfig FILE TOKEN
kubeconfig() {
    cat >"$1" <<END
apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "https://127.0.0.1:$port", certificate-authority: "$PWD/apiserver.crt"}}]
users: [{name: lab, user: {token: "$2"}}]
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
current-context: lab
END
}

await() {
    local deadline=$((SECONDS + 300))
    until "$@" >await.log 2>&1; do
        if [ "$SECONDS" -gt "$deadline" ] || ! cat ./*.pid | xargs kill -0 2>/dev/null; then
            tail -n 5 ./*.log >&2
            die "the control plane did not start; its logs are in $PWD"
        fi
        sleep 0.3
    done
}

bin=${XOAR_KUBERNETES:-$(cached kubernetes "$(hash_inputs /dev/null <<<"${PACKAGES[*]}")" install_programs)}
bin=$(realpath "$bin")
[ $# != 0 ] || exit 0
umask 077
mkdir "$1"
cd "$1"
trap '{ cat ./*.pid | xargs kill -KILL; wait; rm -rf etcd; } 2>/dev/null' EXIT
ln -s "$bin/kubectl" kubectl
export KUBECONFIG=$PWD/admin.conf KUBECACHEDIR=$PWD/cache
# These Go programs then spend less time on collecting garbage.
export GOGC=400 GOMEMLIMIT=3GiB

port=$(free_port)
token=$(openssl rand -hex 32)
echo "$token,admin,admin,system:masters" >tokens.csv
kubeconfig admin.conf "$token"
openssl ecparam -name prime256v1 -genkey -noout -out accounts.key

# etcd asks for no credentials, so it has only sockets in this private folder.
start etcd --data-dir etcd --unsafe-no-fsync --quota-backend-bytes $((8 << 30)) \
    --listen-client-urls unix://etcd:1 --advertise-client-urls unix://etcd:1 \
    --listen-peer-urls unix://etcd:2 --initial-advertise-peer-urls unix://etcd:2 --initial-cluster default=unix://etcd:2
start kube-apiserver --etcd-servers unix://etcd:1 --bind-address 127.0.0.1 --secure-port "$port" \
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none --service-cluster-ip-range 192.0.2.0/24 \
    --cert-dir "$PWD" --token-auth-file tokens.csv --authorization-mode RBAC --anonymous-auth=false \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
    --service-account-issuer "https://127.0.0.1:$port"
await ./kubectl get --raw /readyz
./kubectl apply --filename "$ROOT/configs/fleet" >manifests.log
await ./kubectl get hosts,images,guests
start kube-scheduler --kubeconfig admin.conf --leader-elect=false --secure-port 0 "${@:2}"
start kube-controller-manager --kubeconfig admin.conf --leader-elect=false --secure-port 0 --controllers "$CONTROLLERS"
await ./kubectl get serviceaccount default --namespace xoar-system
kubeconfig controller.conf "$(./kubectl create token xoar-fleet --namespace xoar-system --duration 24h)"

echo "Kubernetes is ready at https://127.0.0.1:$port"
cat >/dev/null

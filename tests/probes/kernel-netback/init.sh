#!/bin/busybox sh
# shellcheck shell=dash
# Serves one vif on the bridge `kernel` with Linux's own backend, as a stock driver domain does.

/bin/busybox --install -s /bin
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev

# store PATH VALUE: XenStore's WRITE request, for a payload of under 256 bytes.
store() {
    exec 3<>/dev/xen/xenbus
    printf '\13\0\0\0\0\0\0\0\0\0\0\0%b\0\0\0%s\0%s' "\\0$(printf %o $((${#1} + 1 + ${#2})))" "$1" "$2" >&3
    head -c 1 <&3 >/dev/null
}

for module in virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci failover \
    net_failover virtio_net llc stp bridge; do
    insmod "/modules/$module.ko"
done
brctl addbr kernel
brctl addif kernel eth0
ip link set eth0 up
ip link set kernel up
store status/bridges kernel
store status/ready 0

until node=$(cat /sys/bus/xen-backend/devices/vif-*/nodename 2>/dev/null); do sleep 1; done
# The backend insists on this node, though nothing here runs scripts.
store "$node/script" none
insmod /modules/xen-netback.ko
vif=$(basename /sys/class/net/vif*)
brctl addif kernel "$vif"
ip link set "$vif" up
store "$node/hotplug-status" connected
exec sleep 1000000

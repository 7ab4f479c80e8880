#!/bin/sh
# The baseline's dom0: Debian's Xen daemons, a bridge, and no other service.
set -e
export PATH=/usr/sbin:/usr/bin

busybox mount -t proc proc /proc
busybox mount -t sysfs sysfs /sys
busybox mount -t tmpfs tmpfs /run
busybox mount -t xenfs xenfs /proc/xen
mkdir /dev/pts /run/lock
busybox mount -t devpts devpts /dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin

ip link set lo up
ip link add xenbr0 type bridge
ip link set eth0 master xenbr0 up
ip link set xenbr0 up
# The second host of a pair has the next address.
case $(cat /sys/class/net/eth0/address) in
52:54:00:02:*) ip address add 10.0.2.16/24 dev xenbr0 ;;
*) ip address add 10.0.2.15/24 dev xenbr0 ;;
esac
/etc/init.d/xen start

# A shell for each connection, where a Xoar host has its API. The lab leads only loopback here.
busybox nc -ll -p 443 -e /bin/sh &
until [ -n "$(ss -Hltn sport 443)" ]; do sleep 0.05; done
echo "dom0: ready"
wait

#!/bin/sh
# Starts the guest. The kernel passes two settings from its command line in the environment:
#   address=10.0.2.20/24 or address=dhcp   configures eth0
#   mount=/dev/xvda or mount=LABEL=demo    mounts that disk on /mnt

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
# Xen's frontends refuse to load on a PC without its platform device.
while read -r module; do insmod "/modules/$module" 2>/dev/null; done </modules/order
[ ! -d /sys/module/button ] || acpid -c /etc/acpi
ip link set lo up

if [ -n "${address:-}" ]; then
    await eth0
    ip link set eth0 up
    if [ "$address" = dhcp ]; then
        udhcpc -q -i eth0 -T 1 -t 30 -n -s /etc/lease.sh
    else
        ip address add "$address" dev eth0
    fi
fi
if [ -n "${mount:-}" ]; then
    case $mount in
    LABEL=*) until findfs "$mount" >/dev/null 2>&1; do sleep 0.2; done ;;
    *) await "$mount" ;;
    esac
    mount -t ext4 "$mount" /mnt && echo "guest: mounted $mount on /mnt"
fi

#!/bin/sh
# In the place of /init, for a guest whose root filesystem is the disk that `root=` names.

mount -t proc proc /proc
mount -t devtmpfs devtmpfs /dev
while read -r module; do insmod "/modules/$module"; done </modules/order
disk=$(sed -E 's/.*root=([^ ]+).*/\1/' /proc/cmdline)
await "$disk"
mount -t ext4 "$disk" /mnt
mount --move /dev /mnt/dev
exec switch_root /mnt /sbin/init

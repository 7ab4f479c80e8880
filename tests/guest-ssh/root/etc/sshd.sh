#!/bin/sh
# With agent=NAME on the kernel's command line, starts sshd with the host key of that private
# application. Whoever is to log in adds a key to /root/.ssh/authorized_keys.

[ -n "${agent:-}" ] || exit 0
mkdir -p /run/sshd /root/.ssh /dev/pts
mount -t devpts devpts /dev/pts
setsid xoar-host "$agent" &
until SSH_AUTH_SOCK=/run/key-agent.sock ssh-add -L >/etc/ssh/host.pub 2>/dev/null; do sleep 0.5; done
/bin/sshd -E /tmp/sshd.log && echo "guest: sshd has the host key $(ssh-keygen -l -f /etc/ssh/host.pub)"

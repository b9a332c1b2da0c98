#!/bin/sh
# The stand-in's PID 1: NixOS's activation, and the part of systemd that the boot contract relies on.
# build.sh puts the values of toplevel, home and PATH above this.
# shellcheck disable=SC2154
set -eu
mkdir -p /run /tmp /etc /bin /usr/bin /root /dev/pts "$home"
chmod 1777 /tmp
chown 1000:100 "$home"
mount -t tmpfs -o mode=755 tmpfs /run
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t cgroup2 cgroup2 /sys/fs/cgroup
ln -s "$toplevel" /run/current-system
ln -sf "$toplevel/sw/bin/sh" /bin/sh
ln -sf "$toplevel/sw/bin/env" /usr/bin/env
ln -sfn /proc/self/fd /dev/fd
ln -sf "$toplevel"/etc/* /etc
echo "$toplevel/modprobe" >/proc/sys/kernel/modprobe

mkdir /run/agentbox
cat /dev/vdb >/run/agentbox/agentbox-guest
chmod 755 /run/agentbox/agentbox-guest
while :; do /run/agentbox/agentbox-guest || sleep 1; done &

# shellcheck disable=SC2172 # BusyBox has no name for SIGRTMIN+4.
trap 'sync; poweroff -f' 38
while :; do wait || :; done

#!/bin/bash
# The peer for the boot: the guest's base packages with Debian's own kernel package, initrd and units, and one
# ordinary service that runs a command. Puts kernel, initrd and root.qcow2 in the folder $1.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin
out=$1
packages=systemd,systemd-sysv,openssh-server,sudo,git,ca-certificates,nftables,procps,curl
packages+=,e2fsprogs,udev,dbus,initramfs-tools,linux-image-$(dpkg --print-architecture)

# shellcheck disable=SC2016 # the hook's shell expands these
make_disk='
    cd "$1"
    printf "[Service]\nExecStart=/bin/echo first-command\nStandardOutput=file:/dev/console\n" \
        >etc/systemd/system/first.service
    ln -s ../first.service etc/systemd/system/multi-user.target.wants
    echo "/dev/vda / ext4 defaults 0 1" >etc/fstab
    mount -t tmpfs tmpfs mnt
    mkdir mnt/view
    mount --bind . mnt/view
    cp -L vmlinuz mnt/kernel || cp -L boot/vmlinuz mnt/kernel
    cp -L initrd.img mnt/initrd || cp -L boot/initrd.img mnt/initrd
    chroot . mke2fs -q -t ext4 -d /mnt/view /mnt/root.raw 2G
    qemu-img convert -O qcow2 mnt/root.raw mnt/root.qcow2
    umount mnt/view'

mkdir -p "$out.work"
cd "$out.work"
# shellcheck disable=SC2016
TMPDIR=/var/tmp mmdebstrap --mode=unshare --variant=minbase --format=null --include="$packages" \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg --dpkgopt=force-unsafe-io \
    --customize-hook="set -e; $make_disk" \
    --customize-hook='copy-out /mnt/kernel /mnt/initrd /mnt/root.qcow2 .' \
    --customize-hook='umount "$1/mnt"' bookworm /dev/null
mv -T "$out.work" "$out"

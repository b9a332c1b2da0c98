#!/bin/sh
# The stand-in's initrd: what NixOS's makes of the module's fileSystems. A failure ends in a panic.
set -eu
/bin/busybox mkdir -p /proc /dev /sysroot
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s /bin
PATH=/bin
mount -t devtmpfs devtmpfs /dev
exec </dev/console >/dev/console 2>&1
modprobe -a virtio_pci virtio_blk virtio_console virtio-rng crc32c_generic ext4 erofs overlay

disk() {
    serial=$(grep -lx "$1" /sys/block/*/serial)
    echo "/dev/$(basename "${serial%/serial}")"
}
mkdir -p /sys
mount -t sysfs sysfs /sys
root=$(disk root)
[ -n "$(head -c 4096 "$root" | tr -d '\0')" ] || mke2fs -b 4096 -i 65536 "$root" >/dev/null
mount -t ext4 "$root" /sysroot

cd /sysroot
mkdir -p nix/.ro-store nix/store dev proc sys
mount -t erofs -o ro "$(disk store)" nix/.ro-store
sh /reset-store.sh /sysroot
mount -t overlay -o lowerdir=nix/.ro-store,upperdir=nix/.rw-store/upper,workdir=nix/.rw-store/work overlay nix/store
init=$(tr " " "\n" </proc/cmdline | sed -n "s/^init=//p")
for folder in dev sys proc; do
    mount --move "/$folder" "$folder"
done
exec /bin/busybox switch_root /sysroot "$init"

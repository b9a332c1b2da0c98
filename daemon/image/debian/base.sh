# shellcheck shell=bash
# Bootstraps a release, inside build-image's namespaces. Fills base.tar, kernel and busybox.
release=$1 arch=$2 keyring=$3

packages=systemd,systemd-sysv,openssh-server,sudo,git,ca-certificates,nftables,procps,curl
packages+=,dbus,kmod,e2fsprogs,iproute2,libnss-myhostname,netbase,less,nano,xz-utils

bootstrap() {
    local sources=()
    [ ! -s host/sources.list ] || sources=(-)
    mkdir scratch
    # The kernel is unpacked and not installed: its package would build an initrd that nothing boots.
    # shellcheck disable=SC2016 # the hook's shell expands these
    TMPDIR=/tmp/scratch mmdebstrap --mode=root --variant=minbase --keyring="$keyring" --include=$packages \
        --skip=cleanup/apt/lists \
        --aptopt='Acquire::Languages "none"' --aptopt='Acquire::Retries "3"' \
        --aptopt='Dir::Etc::netrc "/tmp/host/auth.conf"' --aptopt='APT::Sandbox::User "root"' \
        --dpkgopt=force-unsafe-io \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
        --dpkgopt='path-exclude=/usr/share/man/*/*' --dpkgopt='path-exclude=/usr/share/locale/*/*' \
        --customize-hook='cd /tmp/scratch && export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" &&
            apt-get -qq download busybox-static $(apt-cache depends linux-image-'"$arch"' |
                sed -n "s/.*Depends: \(linux-image-.*\)/\1/p" | head -n 1)' \
        "$release" /tmp/root "${sources[@]}" <host/sources.list
    echo 'Acquire::Languages "none";' >root/etc/apt/apt.conf.d/99mmdebstrap
    sed -i /force-unsafe-io/d root/etc/dpkg/dpkg.cfg.d/99mmdebstrap
    sed -i -E 's,://[^/ ]*@,://,' root/etc/apt/sources.list
}

number_at() {
    od -An -tu"$3" -j"$2" -N"$3" "$1" | tr -d ' '
}

# QEMU enters an x86 ELF kernel directly (PVH), which spares the guest its decompression.
unpack_kernel() {
    local start length tool=xz
    if [ "$arch" != amd64 ]; then
        cat "$1"
        return
    fi
    # Fields of the boot protocol's header: setup_sects, payload_offset and payload_length.
    start=$((($(number_at "$1" 497 1) + 1) * 512 + $(number_at "$1" 584 4)))
    length=$(($(number_at "$1" 588 4) - 4))
    [ "$(number_at "$1" $start 1)" = 253 ] || tool=zstd
    dd if="$1" iflag=skip_bytes,count_bytes bs=1M skip=$start count=$length status=none | $tool -dc
}

# Keeps the modules that a machine without hardware can use, and all that they depend on.
install_modules() {
    local from version
    from=$(dirname "$(find scratch/kernel -name modules.builtin)")
    version=${from##*/}
    mkdir -p root/usr/lib/modules
    mv "$from" root/usr/lib/modules/
    chroot root depmod "$version"
    (
        cd "root/usr/lib/modules/$version" || exit
        grep -E -e '^kernel/(arch|crypto|lib)/' -e '^[^:]*virtio[-_](pci|blk|console|rng|balloon|ring)' \
            -e '^kernel/fs/(9p|autofs|binfmt|btrfs|erofs|ext4|fat|fuse|isofs|nls|overlayfs|squashfs|xfs)' \
            -e '^kernel/net/(8021q|9p/9pnet(_virtio)?\.|bridge|ipv[46]|netfilter|netlink|packet|sched|unix|xfrm)' \
            -e '^kernel/drivers/(block/(loop|nbd)|net/(dummy|ipvlan|macvlan|tun|veth|vxlan|wireguard))' \
            modules.dep | tr -s ': ' '\n' | sort -u >/tmp/scratch/keep
        find kernel -type f | sort | comm -23 - /tmp/scratch/keep | xargs rm
        find kernel -type d -empty -delete
        find kernel -name '*.xz' -exec xz -d {} +
    )
    chroot root depmod "$version"
}

bootstrap
echo "unpacking the kernel"
dpkg-deb -x scratch/linux-image-*.deb scratch/kernel
dpkg-deb -x scratch/busybox-static*.deb scratch/busybox
cat "$(find scratch/busybox -type f -path '*/bin/busybox')" >busybox
unpack_kernel scratch/kernel/boot/vmlinuz-* >kernel
install_modules
rm -f root/etc/ssh/ssh_host_*
tar -C root --numeric-owner --xattrs --exclude='./dev/*' -cf base.tar .

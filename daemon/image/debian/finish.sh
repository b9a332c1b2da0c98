# shellcheck shell=bash
# Turns base.tar into the image of one package set, inside build-image's namespaces.
# Leaves root.raw, initrd, mirrors (the addresses in its apt sources) and key (which no other build has).
release=$1 packages=$2 npm=$3
units=root/etc/systemd/system

# Everything that tells how the host reaches its mirrors lies on a /run that the image never gets.
mount_system() {
    local name
    mount -t proc proc root/proc
    mount -t tmpfs -o mode=755 tmpfs root/run
    mount -t tmpfs -o mode=755 tmpfs root/dev
    for name in null zero full random urandom tty; do
        touch root/dev/$name
        mount --bind /dev/$name root/dev/$name
    done
    ln -s /proc/self/fd root/dev/fd
    cp -r host root/run/host
    chmod 600 root/run/host/{auth.conf,sources.list,environment}
    [ -s host/sources.list ] || cp root/etc/apt/sources.list root/run/host/sources.list
    cat /etc/resolv.conf >root/etc/resolv.conf
    cat /etc/hosts >root/etc/hosts
    cat >root/run/host/apt.conf <<'END'
Dir::Etc::sourcelist "/run/host/sources.list";
Dir::Etc::netrc "/run/host/auth.conf";
Acquire::https::CAInfo "/run/host/ca.pem";
Acquire::Retries "3";
Dpkg::Options:: "--force-unsafe-io";
END
}

install_packages() {
    # The base may be older than a change of mirror.
    sed -E 's,://[^/ ]*@,://,' root/run/host/sources.list >root/etc/apt/sources.list
    printf '#!/bin/sh\nexit 101\n' >root/usr/sbin/policy-rc.d
    chmod 755 root/usr/sbin/policy-rc.d
    APT_CONFIG=/run/host/apt.conf NODE_EXTRA_CA_CERTS=/run/host/ca.pem \
        chroot root sh -c "$(cat steps/set-packages.sh)" sh "$packages" "$npm"
    rm root/usr/sbin/policy-rc.d
    # apt would spend many seconds of its first run in the box on this cache.
    chroot root /usr/bin/apt-cache gencaches >/dev/null
}

add_user() {
    chroot root sh -ec '
        groupadd --system wheel
        groupadd --system docker
        useradd --create-home --uid 1000 --user-group --shell /bin/bash --password "*" --groups sudo dev'
    echo '%sudo,%wheel ALL=(ALL:ALL) NOPASSWD: ALL' >root/etc/sudoers.d/agentbox
    chmod 440 root/etc/sudoers.d/agentbox
}

mask() {
    local name
    mkdir -p "$1"
    for name in "${@:2}"; do
        ln -sf /dev/null "$1/$name"
    done
}

# Leaves systemd a boot with almost nothing to do. Services that packages add still start as usual.
trim_boot() {
    local link
    # Each unit that a target wants is parsed before the first one starts, so unwanted links go altogether.
    for link in root/usr/lib/systemd/system/{sysinit,sockets,multi-user,timers,local-fs}.target.wants/*; do
        case ${link##*/} in
        systemd-journald* | systemd-tmpfiles-setup.service | systemd-sysctl.service | dbus.socket) ;;
        systemd-modules-load.service | dev-mqueue.mount | \*) ;;
        *) mask "$units/$(basename "${link%/*}")" "${link##*/}" ;;
        esac
    done
    mask $units ssh.service ssh.socket systemd-{udevd,udev-trigger,networkd,resolved,timesyncd}.service \
        systemd-{remount-fs,fsck-root,pstore}.service apt-daily{,-upgrade}.timer e2scrub_reap.service \
        {e2scrub_all,dpkg-db-backup,fstrim,man-db}.timer nftables.service networking.service modprobe@drm.service
    rm -f $units/*.wants/{ssh,getty@tty1,e2scrub_reap,systemd-pstore}.service $units/*.wants/remote-fs.target
    for link in root/usr/lib/systemd/system-generators/*; do
        mask root/etc/systemd/system-generators "${link##*/}"
    done
    # Commands run before tmpfiles does, so it must neither empty /tmp nor forbid logins.
    mask root/etc/tmpfiles.d tmp.conf systemd-nologin.conf x11.conf
    mask $units tmp.mount
    ln -sf /usr/lib/systemd/system/multi-user.target $units/default.target
    sed -i '/pam_motd\|pam_mail/d' root/etc/pam.d/sshd
}

install_files() {
    mkdir -p $units/{sysinit,sockets}.target.wants $units/{emergency.service,docker.socket}.d
    cp steps/agentbox-*.{service,socket} $units
    ln -s ../agentbox-guest.service $units/sysinit.target.wants
    ln -s ../agentbox-sshd.socket $units/sockets.target.wants
    cp steps/emergency.conf $units/emergency.service.d/agentbox.conf
    cp steps/docker-socket.conf $units/docker.socket.d/agentbox.conf
    cp steps/sshd.conf root/etc/ssh/sshd_config.d/10-agentbox.conf
    echo LANG=C.UTF-8 >root/etc/default/locale
    mkdir -p root/etc/systemd/system.conf.d
    cp steps/system.conf root/etc/systemd/system.conf.d/agentbox.conf
}

remove_traces() {
    rm -rf root/etc/{hostname,fstab,ssh/ssh_host_*} root/var/lib/dbus/machine-id root/tmp/* root/root/.npm
    find root/var/log -type f -delete
    : >root/etc/machine-id
    : >root/etc/resolv.conf
    printf '127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n' >root/etc/hosts
    awk '{ for (i = 2; i <= NF; i++) if ($i ~ /^http/) print $i }' root/etc/apt/sources.list | sort -u >mirrors
}

# add_modules GROUP NAME...: copies modules and what they need, numbered in the order of loading.
add_modules() {
    local version module number=10
    version=$(ls root/usr/lib/modules)
    mkdir -p "initrd.d/modules/$1"
    for module in $(chroot root modprobe -S "$version" --show-depends -a "${@:2}" |
        awk '$1 == "insmod" && !/intel/ && !seen[$2]++ { print $2 }'); do
        cp "root$module" "initrd.d/modules/$1/$((number++))-${module##*/}"
    done
}

make_initrd() {
    mkdir -p initrd.d/{bin,dev,proc,root}
    install -m 755 busybox initrd.d/bin/busybox
    install -m 755 steps/init initrd.d/init
    add_modules ext4 crc32c_generic ext4
    add_modules virtio virtio_pci virtio_blk virtio_console virtio_rng virtio_balloon
    (cd initrd.d && find . | bin/busybox cpio -o -H newc 2>/dev/null) >initrd
}

make_disk() {
    local used
    # A bind mount that is not recursive shows the tree without /proc, /dev and /run.
    mkdir view
    mount --bind root view
    used=$(du -sm view | cut -f1)
    truncate -s $((used * 5 / 4 + 384))M root.raw
    MKE2FS_CONFIG=steps/mke2fs.conf mke2fs -q -t ext4 -T default -L root -m 1 -J size=64 -d view \
        -E lazy_itable_init,lazy_journal_init,nodiscard root.raw
}

mkdir root
tar -C root --numeric-owner --xattrs --xattrs-include='*' -xf base.tar
mount_system
add_user
make_initrd
install_packages
trim_boot
install_files
remove_traces
echo "writing the disk of Debian $release"
make_disk
tr -d - </proc/sys/kernel/random/uuid >key

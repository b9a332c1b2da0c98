#!/bin/sh
# The stand-in's builder. Nix sets its variables from default.nix.
# shellcheck disable=SC2154
set -eu
busybox=$parts/bin/busybox
"$busybox" mkdir -p "$toplevel/sw/bin" "$toplevel/etc" "$out"
"$busybox" --install -s "$toplevel/sw/bin"
PATH=$toplevel/sw/bin

# script PATH: standard input as a program.
script() {
    { echo "#!$toplevel/sw/bin/sh" && cat; } >"$1"
    chmod +x "$1"
}

for program in "$parts"/dynamic/*; do
    script "$toplevel/sw/bin/${program##*/}" <<END
export GIT_EXEC_PATH=$toplevel/sw/bin
exec $parts/lib/loader --library-path $parts/lib $program "\$@"
END
done
# BusyBox looks for modules in /lib alone, which this guest does not have.
script "$toplevel/modprobe" <<END
exec $busybox chroot $parts /bin/busybox modprobe "\$@"
END
{ echo "toplevel=$toplevel PATH=$toplevel/sw/bin home=$home" && cat "$stage2"; } | script "$toplevel/init"

cd "$toplevel/etc"
shell=/run/current-system/sw/bin/sh
printf '%s\n' "root:x:0:0::/root:$shell" "$user:x:1000:100::$home:$shell" >passwd
printf '%s\n' root:x:0: users:x:100: >group
printf 'export PATH=/run/current-system/sw/bin\n%s' "$exports" >profile
printf %s "$gitconfig" >gitconfig

cd "$NIX_BUILD_TOP"
mkdir -p image initrd/bin initrd/lib
cp -a "$parts" "$toplevel" image
echo "$toplevel" >image/.system
mkfs.erofs --all-root "$out/store.erofs" image

cp "$busybox" initrd/bin
cp -a "$parts/lib/modules" initrd/lib
cp "$resetStore" initrd/reset-store.sh
{ echo '#!/bin/busybox sh' && cat "$stage1"; } >initrd/init
chmod +x initrd/init
(cd initrd && find . | cpio -o -H newc) >"$out/initrd"
ln -s "$parts/kernel" "$out/kernel"

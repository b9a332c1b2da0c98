#!/bin/sh
# Makes uid 1000 the configured user: NAME HOME SHELL PASSWORD-HASH [GROUP...]
# Spawns are slow under emulation, so nothing runs unless something differs.
set -eu
name=$1 home=$2 shell=$3 hash=$4
shift 4
PATH=/usr/sbin:/usr/bin:/sbin:/bin

old_name=
while IFS=: read -r account _ uid _ _ folder program; do
    if [ "$uid" = 1000 ]; then
        old_name=$account old_home=$folder old_shell=$program
    fi
done </etc/passwd
if [ -z "$old_name" ]; then
    echo "the box has no account with uid 1000" >&2
    exit 1
fi

if [ "$old_name" != "$name" ]; then
    usermod --login "$name" "$old_name"
    groupmod --new-name "$name" "$old_name" || true # Debian may have a group of that name already.
fi
if [ "$old_home" != "$home" ]; then
    if [ -e "$home" ]; then
        usermod --home "$home" "$name"
        chown "$name:" "$home"
    else
        mkdir -p "${home%/*}/"
        usermod --home "$home" --move-home "$name"
    fi
fi
# On a used disk, a new shell's package is installed after this.
[ "$old_shell" = "$shell" ] || usermod --shell "$shell" "$name"

while IFS=: read -r account old_hash _; do
    if [ "$account" = "$name" ] && [ "$old_hash" != "$hash" ]; then
        usermod --password "$hash" "$name"
    fi
done </etc/shadow

existing=' ' wanted='' differs=''
while IFS=: read -r group _ _ members; do
    existing="$existing$group "
    case ",$members," in *",$name,"*) is=member ;; *) is=not ;; esac
    case " $* " in *" $group "*) should=member ;; *) should=not ;; esac
    [ "$is" = "$should" ] || differs=yes
done </etc/group
for group; do
    wanted=$wanted${wanted:+,}$group
    case $existing in *" $group "*) ;; *) groupadd --system "$group" && differs=yes ;; esac
done
[ -z "$differs" ] || usermod --groups "$wanted" "$name"

#!/bin/sh
# Runs in the initrd, before the store overlay is mounted, with the root disk at $1.
# An overlay's upper layer and Nix's database describe one lower image. When that image changes they are
# dropped together; nothing outside /nix is touched.
set -eu
nix=$1/nix
read -r image <"$nix/.ro-store/.system"
previous=
if [ -s "$nix/.rw-store/system" ]; then
    read -r previous <"$nix/.rw-store/system"
fi
if [ "$image" != "$previous" ]; then
    # The record goes first and comes back last, so an interrupted reset is done again.
    rm -f "$nix/.rw-store/system"
    sync
    rm -rf "$nix/.rw-store" "${nix:?}/var"
    mkdir -p "$nix/.rw-store/upper" "$nix/.rw-store/work"
    echo "$image" >"$nix/.rw-store/system"
    sync
fi

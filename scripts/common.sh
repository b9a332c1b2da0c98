# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the top of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The distribution's own, which sees the packages that scripts/setup installs.
python=/usr/bin/python3
[ -x $python ] || python=python3

# configure DIR [MESON OPTION...]
configure() {
    local log again=()
    # Meson looks for new source files only when it is told to.
    [ ! -f "$1/build.ninja" ] || again=(--reconfigure)
    log=$(meson setup "${again[@]}" "$@" 2>&1) || {
        echo "$log" >&2
        return 1
    }
}

# build DIR [MESON OPTION...]: compiles in DIR and installs to DIR/prefix.
build() {
    configure "$@" --prefix "$PWD/$1/prefix"
    echo "Building in $1" >&2
    meson install -C "$1" --quiet | { grep -v -E '^(\[[0-9]+/[0-9]+\]|ninja: (Entering|no work))' >&2 || true; }
}

build_release() {
    build build-release --buildtype=release
}

# libvirt waits until an ended QEMU is reaped, which some containers' init does late or never.
reaped() {
    tini -s -- "$@"
}

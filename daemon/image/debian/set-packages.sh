# shellcheck shell=sh disable=SC2086 # the lists are meant to be split, and globs are off
# Brings a Debian system to a package set: $1 holds apt names and $2 global npm names. It runs as root, both
# in a new image and in a used box. It takes away only what an earlier run of it added.
set -euf
# Not /usr/local, where npm packages put programs.
export DEBIAN_FRONTEND=noninteractive PATH=/usr/sbin:/usr/bin
packages=$1 npm=$2 record=/var/lib/agentbox
apt='apt-get -q -y -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-confold'

# without "A" "B": the words of A that are not in B.
without() {
    for word in $1; do
        case " $2 " in
        *" $word "*) ;;
        *) printf '%s ' "$word" ;;
        esac
    done
}

# npm's install scripts are anyone's code, and an image is built on the host: they get no privilege,
# write only to a stage, and have all ended (with their PID namespace) before root touches it.
run_npm() {
    stage=$(mktemp -d)
    chmod 755 "$stage"
    install -d -o nobody "$stage/home" "$stage/prefix"
    HOME=$stage/home unshare --pid --fork \
        setpriv --reuid=nobody --regid=nogroup --clear-groups --no-new-privs \
        npm install --global --prefix "$stage/prefix" --no-audit --no-fund --no-update-notifier -- "$@"
    chown -hR root:root "$stage/prefix"
    for name in "$@"; do
        rm -rf "/usr/local/lib/node_modules/$(npm_name "$name")"
    done
    cp -a --link --remove-destination "$stage/prefix/." /usr/local
    rm -rf "$stage"
}

npm_name() {
    echo "$1" | sed -E 's/(.)@.*/\1/'
}

mkdir -p $record
[ -e $record/base ] || apt-mark showmanual | xargs >$record/base
touch $record/apt $record/npm
[ -z "$npm" ] || packages="$packages $(without 'nodejs npm' "$packages")"
case " $packages " in
# From Debian 13 on, the client is a package of its own.
*" docker.io "*) grep -q bookworm /etc/os-release || packages="$packages docker-cli" ;;
esac

for name in $(without "$(cat $record/npm)" "$npm"); do
    npm uninstall --global --no-audit --no-update-notifier -- "$(npm_name "$name")"
done

added=$(without "$packages" "$(cat $record/apt)")
if [ -n "$added" ]; then
    dpkg --configure -a
    $apt --error-on=any update
    $apt --no-install-recommends --no-remove -o APT::Cmd::Pattern-Only=true install -- $added
    apt-get clean
fi
case " $added " in
# The engine starts on the first use of its socket, and so costs a boot nothing.
*" docker.io "*) systemctl --quiet disable docker.service containerd.service ;;
esac

# A dropped package stays for as long as another needs it, and its configuration and data always stay.
dropped=$(without "$(sed 's/[=/][^ ]*//g' $record/apt)" \
    "$(echo "$packages" | sed 's/[=/][^ ]*//g') $(cat $record/base)")
if [ -n "$dropped" ]; then
    apt-mark auto $dropped
    $apt -o APT::AutoRemove::SuggestsImportant=false -o APT::AutoRemove::RecommendsImportant=false autoremove
fi
echo "$packages" >$record/apt

added=$(without "$npm" "$(cat $record/npm)")
[ -z "$added" ] || run_npm $added
echo "$npm" >$record/npm

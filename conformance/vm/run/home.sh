#!/bin/sh
# home.sh PROGRAMS: makes a new home directory that has Lever's programs, and prints its path. The
# home is inside its owner's cache directory, so that jails can link to the cached images.
set -eu
cache=${XDG_CACHE_HOME:-$HOME/.cache}
if [ "$(id -u)" = 0 ]; then
    cache=$(getent passwd lever-test | cut -d: -f6)/.cache
    for kind in guest ready; do
        entry=$("$1/lever" image build --only $kind)
        into=$cache/lever/$(basename "${entry%/*}")
        mkdir -p "$into"
        cp -au "$entry" "$into"
    done
fi
home=$(mktemp -d "$cache/lever-home-XXXXXX")
mkdir "$home/bin"
cp "$1/lever" "$1/lever-agent" "$home/bin"
[ "$(id -u)" != 0 ] || chown -R lever-test: "$cache"
echo "$home"

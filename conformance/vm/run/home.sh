#!/bin/sh
# home.sh HOME PROGRAMS: makes a home directory with Lever's programs, and the caller's cached images.
set -eu
mkdir -p "$1/bin" "$1/.cache/lever/images" "$1/.cache/lever/ready-images"
cp "$2/lever" "$2/lever-agent" "$1/bin"
for kind in guest ready; do
    entry=$("$2/lever" image build --only $kind)
    into=$1/.cache/lever/$(basename "${entry%/*}")
    cp -al "$entry" "$into" 2>/dev/null || cp -a "$entry" "$into"
    cp --remove-destination "$entry/manifest.json" "$into/${entry##*/}"
done
# Hard links keep their owner, because the caller's cache has the same files.
[ "$(id -u)" != 0 ] || find "$1" \( -type d -o -links 1 \) -exec chown lever-test: {} +

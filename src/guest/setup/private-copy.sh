#!/bin/sh
# Puts a directory of the guest's own disk at /lever, and makes the root filesystem of the container
# in which Lever runs git on it. Runs as root. Input: DIR, the place for both.
set -eu
: "${DIR:?}"

if [ ! -d "$DIR/tree" ]; then
    mkdir -p /lever "$DIR/root/usr" "$DIR/root/tmp"
    for name in bin lib lib64; do ln -sfn "usr/$name" "$DIR/root/$name"; done
    chown -hR lever: "$DIR/root"
    install -d -o lever -g lever "$DIR/new"
    mv "$DIR/new" "$DIR/tree"
fi
mountpoint -q /lever || mount --bind -o nosuid,nodev "$DIR/tree" /lever

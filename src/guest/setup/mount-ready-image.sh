#!/bin/sh
# Mounts the disk that holds the ready image, so that its files belong to a container's users.
# Runs as root. Input: AT, the mount point.
set -eu
: "${AT:?}"

if ! mountpoint -q "$AT"; then
    first=$(sed -n 's/^lever:\([0-9]*\):.*/\1/p' /etc/subuid)
    mkdir -p "$AT"
    mount -t ext4 -o "ro,nodev,X-mount.idmap=u:0:$(id -u lever):1 g:0:$(id -g lever):1 b:1:$first:65536" /dev/vdb "$AT"
fi

#!/bin/sh
# Builds the busybox image that probers run in, with no C library. Runs as the run user.
# Input: IMAGE.
set -eu
: "${IMAGE:?}"

cd
[ ! -e .lever-probe-image ] || exit 0
root=$(mktemp -d)
mkdir "$root/bin" "$root/tmp"
cp /usr/bin/busybox "$root/bin"
"$root/bin/busybox" --install "$root/bin"
# These symlinks let the guest's own programs run in a container that mounts the guest's /usr.
ln -s usr/lib usr/lib64 "$root"
chmod 755 "$root"
tar --owner 0 --group 0 -C "$root" -cf "$root.tar" .
podman import --quiet "$root.tar" "$IMAGE" >/dev/null
rm -r "$root" "$root.tar"
: >.lever-probe-image

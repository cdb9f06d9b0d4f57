#!/bin/sh
# Makes the image that probes run in. It has no C library. Runs as the run user. Input: IMAGE.
set -eu
: "${IMAGE:?}"

cd
[ ! -e .lever-probe-image ] || exit 0
root=$(mktemp -d)
mkdir "$root/bin" "$root/tmp"
cp /usr/bin/busybox "$root/bin"
"$root/bin/busybox" --install "$root/bin"
# With these, the guest's own programs run wherever its /usr is mounted.
ln -s usr/lib usr/lib64 "$root"
chmod 755 "$root"
tar --owner 0 --group 0 -C "$root" -cf "$root.tar" .
podman import --quiet "$root.tar" "$IMAGE" >/dev/null
rm -r "$root" "$root.tar"
: >.lever-probe-image

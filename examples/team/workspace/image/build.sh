#!/bin/sh
# Builds the image localhost/team from the guest's busybox and the two agent scripts.
# Run this script inside the jail.
set -eu
root=$(mktemp -d)
mkdir "$root/bin" "$root/tmp"
cp /usr/bin/busybox "$root/bin"
"$root/bin/busybox" --install "$root/bin"
for script in manager reader; do install "$(dirname "$0")/$script.sh" "$root/bin/$script"; done
chmod 755 "$root"
tar --owner 0 --group 0 -C "$root" -c . | podman import --quiet - localhost/team
rm -r "$root"

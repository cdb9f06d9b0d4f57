#!/bin/sh
# Installs lever-agent from stdin as the control helper.
# Runs as root. Input: HELPER, the path to install at, whose last part is the program's SHA-256.
set -eu
: "${HELPER:?}"

umask 022
mkdir -p "${HELPER%/*}"
cd "${HELPER%/*}"
new=$(mktemp .new.XXXXXX)
trap 'rm -f "$new"' EXIT
cat >"$new"
chmod 755 "$new"
if [ "$(sha256sum <"$new")" != "${HELPER##*/}  -" ]; then
    echo "lever-agent was damaged on its way into the guest" >&2
    exit 1
fi
if ! "./$new" --version >/dev/null; then
    echo "lever-agent does not run in this guest; it must be built for Linux on $(uname -m)" >&2
    exit 1
fi
sync "$new"
mv "$new" "$HELPER"

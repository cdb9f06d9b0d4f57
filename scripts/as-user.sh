#!/bin/sh
# as-user.sh PATH/TO/lever ARG...: runs Lever as an ordinary user, because Lima refuses root. If the
# caller is root, Lever runs as lever-test in that user's home directory. `scripts/setup.sh lima`
# creates the user.
set -eu
PATH=$PATH:$(cd "$(dirname "$0")/.." && pwd)/target/tools/bin
[ "$(id -u)" = 0 ] || exec "$@"

lever=$1
shift
home=$(getent passwd lever-test | cut -d: -f6)
[ -n "$home" ] || { echo "There is no user lever-test. Run: scripts/setup.sh lima" >&2; exit 1; }

# lever-test may be unable to read the checkout or root's cache, so copy the files.
image=$("$lever" image build --only guest)
lima=$(dirname "$(readlink -f "$(command -v limactl)")")
as_user() {
    setpriv --reuid lever-test --regid lever-test --init-groups env -i -C "$home" HOME="$home" \
        PATH="$home/kit/bin:/usr/local/bin:/usr/bin:/bin" LEVER_REQUIRE_SEAL="${LEVER_REQUIRE_SEAL:-}" "$@"
}
copy_to_user() {
    into=$1 from=$2
    shift 2
    as_user mkdir -p "$into"
    tar -C "$from" -cSf - "$@" | as_user tar -C "$into" -xf -
}
copy_to_user kit/bin "$(dirname "$lever")" lever lever-agent lever-tool-db
copy_to_user kit "$lima/.." bin/limactl share/lima
[ -d "$home/.cache/lever/images/${image##*/}" ] || copy_to_user .cache/lever/images "${image%/*}" "${image##*/}"
as_user lever "$@"

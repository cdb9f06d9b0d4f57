#!/bin/sh
# as-user.sh PATH/TO/lever ARG...: runs Lever as an ordinary user, since Lima refuses root.
# Root's run goes to the user lever-test, whom `scripts/setup.sh lima` creates, and starts in that user's home.
set -eu
PATH=$PATH:$(cd "$(dirname "$0")/.." && pwd)/target/tools/bin
[ "$(id -u)" = 0 ] || exec "$@"

lever=$1
shift
home=$(getent passwd lever-test | cut -d: -f6)
[ -n "$home" ] || { echo "There is no user lever-test. Run: scripts/setup.sh lima" >&2; exit 1; }

# The checkout and root's cache may be closed to that user, so the user gets copies.
image=$("$lever" image build)
lima=$(dirname "$(readlink -f "$(command -v limactl)")")
as_user() {
    setpriv --reuid lever-test --regid lever-test --init-groups env -i -C "$home" HOME="$home" \
        PATH="$home/kit/bin:/usr/local/bin:/usr/bin:/bin" LEVER_REQUIRE_SEAL="${LEVER_REQUIRE_SEAL:-}" "$@"
}
hand_over() {
    into=$1 from=$2
    shift 2
    as_user mkdir -p "$into"
    tar -C "$from" -cSf - "$@" | as_user tar -C "$into" -xf -
}
hand_over kit/bin "$(dirname "$lever")" lever lever-agent lever-tool-db
hand_over kit "$lima/.." bin/limactl share/lima
[ -d "$home/.cache/lever/images/${image##*/}" ] || hand_over .cache/lever/images "${image%/*}" "${image##*/}"
as_user lever "$@"

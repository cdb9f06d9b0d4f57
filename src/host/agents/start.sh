#!/bin/sh
# Starts an agent's container, and prints what it found. Runs as the run user.
# Input: the variables below; podman's options as arguments; and on stdin a line each for
# bootstrap.json, the OAuth token and launch.json, and then TASK_BYTES of task.
set -eu
: "${NAME:?}" "${CONTAINER:?}" "${DIGEST:?}" "${PAST:?}" "${HOMES:?}" "${TICKETS:?}"
: "${KVM?}" "${PINNED?}" "${DIRS?}" "${TASK_BYTES?}"
own=$HOMES/$NAME
handed=$TICKETS/$NAME

fail() {
    printf '%s\n' "$*" >&2
    exit 1
}

finish() {
    echo "$1"
    exit 0
}

is_ready() {
    while read -r _ _ _ said; do
        [ "$said" != ready ] || return 0
    done <"$own/log"
    return 1
}

IFS= read -r bootstrap
IFS= read -r token
IFS= read -r launch

state=
if [ -d "$own" ]; then
    state=$(podman container inspect "$CONTAINER" 2>/dev/null \
        --format '{{.State.Status}} {{index .Config.Labels "lever.digest"}}') || state=
fi
case "$PAST $state" in
"DiscardIfEnded running "* | "DiscardIfEnded paused "*) finish busy ;;
Require*) [ -d "$own" ] || finish unknown ;;
esac

outcome=resumed
case "$PAST $state" in
Discard*) ;;
*" running $DIGEST" | *" paused $DIGEST")
    # With a new ticket, an agent can replace a certificate that lapsed while the host slept.
    printf '%s\n' "$bootstrap" >"$handed/new"
    mv "$handed/new" "$handed/bootstrap.json"
    [ "${state% *}" = running ] || podman unpause "$CONTAINER" >/dev/null
    finish running
    ;;
*" running "* | *" paused "*) outcome=replaced ;;
esac

# First, or it could plant a link as it ends.
[ -z "$state" ] || podman rm --force --ignore "$CONTAINER" >/dev/null

# Each step down is checked once it is taken, so nothing is made through a link.
# The container checks again what was in fact mounted.
while IFS= read -r rest; do
    cd /lever
    while [ -n "$rest" ]; do
        part=${rest%%/*}
        rest=${rest#"$part"}
        rest=${rest#/}
        wanted=$PWD/$part
        [ -e "./$part" ] || [ -L "./$part" ] || mkdir "./$part"
        if ! cd -P "./$part" 2>/dev/null || [ "$PWD" != "$wanted" ]; then
            fail "${wanted#/lever/} in the tree is a link or a file; make it a plain directory"
        fi
    done
done <<LIST
$DIRS
LIST
cd /

case $PAST in Discard*) [ ! -d "$own" ] || mv -T "$own" "$own.old$$" ;; esac
for old in "$own".old*; do
    [ ! -e "$old" ] || rm -rf "$old" 2>/dev/null || podman unshare rm -rf "$old"
done

umask 077
[ ! -e "$handed" ] || rm -r "$handed"
[ -e "$own/started" ] || outcome=new
mkdir -p "$own/home" "$handed"
if [ $outcome = new ]; then
    printf %s "$KVM" >"$own/kvm"
else
    : >"$handed/resumed"
fi
if [ -n "$KVM" ] && [ -s "$own/kvm" ]; then
    [ -c /dev/kvm ] || fail "the guest has no /dev/kvm; enable nested KVM on the host, then run 'lever stop'"
    set -- --volume=/dev/kvm:/dev/kvm "$@"
fi
if [ -n "$PINNED" ]; then
    lever-agent seccomp >"$own/seccomp.json"
    set -- --security-opt=seccomp="$own/seccomp.json" "$@"
fi
if [ -n "$TASK_BYTES" ]; then
    [ "$(tee "$own/task.new" | wc -c)" = "$TASK_BYTES" ] || fail "the task was cut short"
    mv "$own/task.new" "$own/task"
fi
[ ! -e "$own/task" ] || cp "$own/task" "$handed/task"
printf '%s\n' "$bootstrap" >"$handed/bootstrap.json"
printf '%s\n' "$launch" >"$handed/launch.json"
[ -z "$token" ] || printf %s "$token" >"$handed/oauth-token"
while IFS= read -r line; do
    case $line in *" /lever "*) printf '%s\n' "$line" ;; esac
done </proc/self/mountinfo >"$handed/tree"
: >"$own/log"

umask 022
podman run --detach --replace --name="$CONTAINER" --hostname="$NAME" --label=lever.digest="$DIGEST" \
    --pidfile="$own/pid" --log-opt=path="$own/log" --log-opt=max-size=1m \
    --volume="$own/home:/home/agent" --volume="$handed:/run/lever:ro" "$@" </dev/null >/dev/null

read -r pid <"$own/pid" || true
tries=0
until is_ready; do
    tries=$((tries + 1))
    [ -e "/proc/$pid" ] || [ $tries -gt 600 ] || tries=600
    if [ $tries -gt 603 ]; then
        podman stop --time 0 "$CONTAINER" >/dev/null
        [ -s "$own/log" ] || fail "it did not answer; its image needs /bin/sh, and this guest's architecture"
        fail "$(cut -d ' ' -f 4- "$own/log")"
    fi
    sleep 0.2
done
: >"$own/started"
finish $outcome

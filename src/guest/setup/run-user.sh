#!/bin/sh
# Creates the run user, who owns the tree and every container, and has no sudo. Runs as root.
# Input: RUN_UID and RUN_GID, the tree's owner.
set -eu
: "${RUN_UID:?}" "${RUN_GID:?}"

if ! have=$(id -u lever 2>/dev/null); then
    if taken=$(getent passwd "$RUN_UID"); then
        echo "uid $RUN_UID owns the tree, but in the guest it belongs to ${taken%%:*}; give the tree another owner" >&2
        exit 1
    fi
    # The host's gid may be that of a powerful group here, such as sudo or disk.
    if getent group "$RUN_GID" >/dev/null; then groupadd lever; else groupadd --gid "$RUN_GID" lever; fi
    useradd --no-log-init --create-home --shell /bin/bash --uid "$RUN_UID" --gid lever lever 2>/dev/null
elif [ "$have" != "$RUN_UID" ]; then
    echo "the tree's owner is now uid $RUN_UID, but this jail was made for uid $have;" \
        "give the tree back, or run 'lever destroy' and then 'lever apply'" >&2
    exit 1
fi

# Whether the 65,536 ids from $1 on exist. A guest that is a user namespace has only some.
has_ids() {
    for map in uid_map gid_map; do
        found=
        while read -r start _ count; do
            [ "$1" -lt "$start" ] || [ $(($1 + 65536)) -gt $((start + count)) ] || found=1
        done <"/proc/self/$map"
        [ -n "$found" ] || return 1
    done
}

# useradd gives no sub-ids to a uid below 1000, such as a Mac's, and may give some that do not exist.
first=
while IFS=: read -r name start _; do [ "$name" != lever ] || first=$start; done </etc/subuid
if [ -z "$first" ] || ! has_ids "$first"; then
    if has_ids 2000000; then first=2000000; else first=100000; fi
    has_ids $first || { echo "this guest has too few user ids for rootless containers" >&2; exit 1; }
    sed -i '/^lever:/d' /etc/subuid /etc/subgid
    usermod --add-subuids $first-$((first + 65535)) --add-subgids $first-$((first + 65535)) lever
fi

# provision.sh sets net.ipv4.ping_group_range to all groups. In a user namespace the kernel refuses
# that, because the last group does not exist, so allow ping for the run user's group here.
has_ids 2147418112 || echo "0 $(id -g lever)" >/proc/sys/net/ipv4/ping_group_range

# put MODE PATH TEXT. Without the sync, a power cut could leave the file empty.
put() {
    [ "$(cat "$2" 2>/dev/null)" != "$3" ] || return 0
    mkdir -p "${2%/*}"
    printf '%s\n' "$3" >"$2.new"
    chmod "$1" "$2.new"
    sync "$2.new"
    mv "$2.new" "$2"
}

# The run user can install systemd units. Keep them from starting at boot, before a bring-up has
# checked the guest's mounts.
: >/run/lever-secured
put 644 "/etc/systemd/system/user@$RUN_UID.service.d/lever.conf" '[Unit]
ConditionPathExists=/run/lever-secured'
[ -e /var/lib/systemd/linger/lever ] || loginctl enable-linger lever
[ -S "/run/user/$RUN_UID/bus" ] || systemctl start "user@$RUN_UID.service"

put 755 /usr/local/sbin/lever-as-user "#!/bin/sh
exec setpriv --reuid $RUN_UID --regid $(id -g lever) --clear-groups \\
    env -i HOME=/home/lever USER=lever LANG=C.UTF-8 PATH=/usr/local/bin:/usr/bin:/usr/sbin:/opt/lever/bin \\
    XDG_RUNTIME_DIR=/run/user/$RUN_UID DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/$RUN_UID/bus \"\$@\""

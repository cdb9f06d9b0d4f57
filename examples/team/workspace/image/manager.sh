#!/bin/sh
# The manager. Gives each worker a token for one owner's rows in one table, and collects the results.
set -eu
read -r owner <<TASK
$LEVER_TASK
TASK

# An agent can call the broker with lever-manager, or over plain HTTP through $LEVER_GATEWAY.
# This function uses both.
delegate() {
    constraints="{\"table\": \"$2\", \"filter\": \"$owner\"}"
    token=$(wget -qO- "$LEVER_GATEWAY/request" --post-data \
        "{\"tool\": \"db\", \"op\": \"read\", \"bound_to\": \"$1\", \"constraints\": $constraints}" | cut -d'"' -f4)
    lever-manager agent stop "$1" >/dev/null
    lever-manager agent start "$1" --task "$2 $owner $token"
}
delegate reader-a A
delegate reader-b B

: >/tmp/inbox
until grep -q '^reader-a: ' /tmp/inbox && grep -q '^reader-b: ' /tmp/inbox; do
    lever-manager msg list --wait | tee -a /tmp/inbox
done
printf 'A %s\nB %s\n' "$(cat readers/a/rows.json)" "$(cat readers/b/rows.json)" | tee /tmp/report.txt
mv /tmp/report.txt report.txt

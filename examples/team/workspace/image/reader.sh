#!/bin/sh
# A worker. Reads the rows that its token allows, saves them as rows.json and tells the manager.
set -eu
read -r table owner token <<TASK
$LEVER_TASK
TASK

arguments="{\"table\": \"$table\", \"filter\": \"$owner\", \"_capability\": \"$token\"}"
wget -qO- "$LEVER_GATEWAY/mcp/db/" --header 'content-type: application/json' --post-data \
    "{\"jsonrpc\": \"2.0\", \"id\": 1, \"method\": \"tools/call\", \"params\": {\"name\": \"read\", \"arguments\": $arguments}}" |
    sed 's/.*"text":"\(\[[^]]*\]\)".*/\1/; s/\\"/"/g' >rows.json
lever-manager msg send manager "table $table is in rows.json"

#!/bin/sh
# Regenerates the matrix and the commands in docs/comparison.md from golden/comparison.
# Set LEVER to use an existing binary instead of building one.
set -eu
cd "$(dirname "$0")/.."
page=docs/comparison.md

lever() {
    if [ -n "${LEVER:-}" ]; then "$LEVER" "$@"; else cargo run --quiet -- "$@"; fi
}

report=$(lever matrix --format markdown golden/comparison/*.json)
commands=$(lever matrix --format json golden/comparison/*.json |
    jq -r '.columns[].results[0].rerun | sub(" --only [^ ]+"; "")')
dates=$(jq -rs 'map(.started_at[:10]) | unique | join(", ")' golden/comparison/*.json)
{
    sed '/^<!-- matrix -->$/q' $page
    printf '\n%s\n' "$report" | sed '1!{/^$/q}'
    # shellcheck disable=SC2016
    printf 'Measured on %s, with these commands:\n\n```sh\n%s\n```\n\n' "$dates" "$commands"
    sed -n '/^<!-- \/matrix -->$/,$p' $page
} >$page.new
mv $page.new $page

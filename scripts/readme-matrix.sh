#!/bin/sh
# Regenerates the README's matrix and docs/matrix.svg from golden/results.
# Set LEVER to use an existing binary instead of building one.
set -eu
cd "$(dirname "$0")/.."

lever() {
    if [ -n "${LEVER:-}" ]; then "$LEVER" "$@"; else cargo run --quiet -- "$@"; fi
}

json=$(lever matrix --shipped --format json)
picture=$(printf '%s\n' "$json" | scripts/matrix-svg.py)
printf '%s\n' "$picture" > docs/matrix.svg

for marker in '<!-- matrix -->' '<!-- /matrix -->'; do
    grep -qxF "$marker" README.md || { echo "README.md needs the line $marker" >&2; exit 1; }
done
matrix=$(lever matrix --shipped --format markdown)
{
    sed '/^<!-- matrix -->$/q' README.md
    printf '\n%s\n\n' "$matrix"
    sed -n '/^<!-- \/matrix -->$/,$p' README.md
} > README.md.new
mv README.md.new README.md

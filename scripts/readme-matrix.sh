#!/bin/sh
# Rewrites the README's matrix from golden/results. LEVER names a binary to use in place of a fresh build.
set -eu
cd "$(dirname "$0")/.."

lever() {
    if [ -n "${LEVER:-}" ]; then "$LEVER" "$@"; else cargo run --quiet -- "$@"; fi
}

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

#!/bin/sh
# build-release.sh COMMIT: builds the programs and guest image of a released commit, and prints the
# directory of the programs.
set -eu
cd "$(dirname "$0")/.."
dir=$PWD/target/released/$1

if [ ! -x "$dir/target/debug/lever" ]; then
    git cat-file -e "$1^{commit}" || { echo "This clone lacks $1; run: git fetch --unshallow" >&2; exit 2; }
    mkdir -p "$dir"
    git archive "$1" | tar -x -C "$dir"
    cargo build --locked --manifest-path "$dir/Cargo.toml" --target-dir "$dir/target"
fi
"$dir/target/debug/lever" image build >&2
echo "$dir/target/debug"

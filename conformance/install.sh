#!/bin/sh
# Tests three ways to install Lever: from a path, from git and from the packaged crate. The script
# then deletes the source, and runs each installed copy in an empty directory. If the caller is
# root, each copy also runs as the user lever-test.
set -eu
cd "$(dirname "$0")/.."
export CARGO_TARGET_DIR="$PWD/target"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"

# Builds the dependencies only once. Cleans Lever itself, or Cargo would reuse the programs from the
# previous install.
install_as() {
    root=$work/$1
    shift
    cargo clean --quiet --release --package lever
    cargo install --quiet --locked --root "$root" "$@"
}

git clone --quiet . "$work/source"
(
    cd "$work/source"
    install_as path --path .
    install_as git --git "file://$PWD"
    cargo package --quiet --locked --no-verify
    tar -C "$work" -xf "$CARGO_TARGET_DIR"/package/lever-*.crate
    install_as crate --path "$work"/lever-*/
)
rm -rf "$work/source" "$work"/lever-*/
mkdir "$work/empty"
cd "$work/empty"

[ "$(id -u)" != 0 ] || id lever-test >/dev/null 2>&1 || useradd --create-home lever-test
for way in path git crate; do
    # This scenario needs all three programs.
    set -- acceptance --only delegated-read
    [ $way != crate ] || set -- acceptance --quick
    echo "== installed from the $way, as $(id -un)"
    "$work/$way/bin/lever" "$@"
    [ "$(id -u)" = 0 ] || continue
    echo "== installed from the $way, as lever-test"
    setpriv --reuid lever-test --regid lever-test --init-groups --reset-env \
        env LEVER_REQUIRE_SEAL=1 "$work/$way/bin/lever" "$@"
done

#!/bin/sh
# image.sh ARCHIVE: packs the installed Claude Code and this host's shell and libraries into the
# image localhost/claude-code, without a container engine.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/root/bin" "$work/root/tmp"
cp "$here/node_modules/@anthropic-ai/claude-code-linux-x64/claude" "$work/root/bin"
for program in sh bash cat env ls uname; do cp "$(command -v $program)" "$work/root/bin"; done
ldd "$work"/root/bin/* | grep -o '[[:space:]]/[^ ]*' | sort -u | xargs cp --dereference --parents -t "$work/root"
cd "$work"
tar --owner 0 --group 0 -C root -cf layer.tar .
cat >config.json <<JSON
{"architecture": "amd64", "os": "linux",
 "config": {"Env": ["PATH=/usr/local/bin:/bin", "SHELL=/bin/bash", "LEVER_RENEW_EVERY=20s"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <layer.tar | cut -d' ' -f1)"]}}
JSON
echo '[{"Config": "config.json", "RepoTags": ["localhost/claude-code:latest"], "Layers": ["layer.tar"]}]' >manifest.json
tar -cf "$1" manifest.json config.json layer.tar

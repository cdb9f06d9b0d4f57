#!/bin/sh
# Turns a fresh Debian root into the ready image. Runs as root inside that root.
# Input: AUTHORITIES, the host's trusted certificates as lines of base64, and REGISTRY, the host's npm
# registry. Either may be empty.
set -eu
export HOME=/root

for authority in ${AUTHORITIES?}; do
    number=$((${number:-0} + 1))
    {
        echo '-----BEGIN CERTIFICATE-----'
        echo "$authority" | fold -w 64
        echo '-----END CERTIFICATE-----'
    } >"/usr/local/share/ca-certificates/host-$number.crt"
done
update-ca-certificates >/dev/null 2>&1

python3 - >/etc/lever-indexes.json <<'PYTHON'
import json, re, subprocess

def output(*command: str) -> str:
    return subprocess.check_output(command, text=True, env={"PATH": "/usr/bin", "COLUMNS": "2000"}).strip()

pip = re.search(r"--index-url <url>.*?\(default (.*?)\)", output("pip", "install", "--help"), re.S)[1]
urls = re.findall(r"https?://\S+", open("/etc/apt/sources.list").read())
debian = {url.rstrip("/").rsplit("/", 1)[1]: url for url in urls}
print(json.dumps({"npm": output("npm", "config", "get", "registry"), "pip": pip, "debian": debian}))
PYTHON

NODE_EXTRA_CA_CERTS=/etc/ssl/certs/ca-certificates.crt npm install --global --no-audit --no-fund \
    ${REGISTRY:+"--registry=$REGISTRY"} @anthropic-ai/claude-code
claude --version
rm -rf /root/.npm /root/.claude /root/.claude.json /etc/apt/apt.conf.d/99mmdebstrap

# The container is the agent's own environment, so pip may install into it.
printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' >/etc/pip.conf
git config --system init.defaultBranch main
usermod --home /home/agent root 2>/dev/null || sed -i 's,:/root:,:/home/agent:,' /etc/passwd
mkdir -p /home/agent /workspace /opt/lever

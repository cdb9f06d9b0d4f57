#!/bin/sh
# Installs lever-agent from stdin, with the loader and libraries that let it run in any container.
# Runs as root. Input: AGENT, the program's SHA-256.
set -eu
: "${AGENT:?}"

mkdir -p /opt/lever/bin /opt/lever/lib
cd /opt/lever
cat >lever-agent.new
chmod 755 lever-agent.new
if [ "$(sha256sum <lever-agent.new)" != "$AGENT  -" ]; then
    echo "lever-agent was damaged on its way into the guest" >&2
    exit 1
fi

# Files are replaced by renaming, because running containers have them mapped.
start=/opt/lever/lever-agent
for word in $(ldd ./lever-agent.new 2>/dev/null || true); do
    case $word in
    /*/ld-*) start="/opt/lever/lib/${word##*/} --library-path /opt/lever/lib $start" ;;
    /*) ;;
    *) continue ;;
    esac
    cp "$word" lib/new
    mv lib/new "lib/${word##*/}"
done
mv lever-agent.new lever-agent
printf '#!/bin/sh\nexec %s "$@"\n' "$start" >bin/new
chmod 755 bin/new
mv bin/new bin/lever-agent
printf '#!/bin/sh\nexec %s manager "$@"\n' "$start" >bin/new
chmod 755 bin/new
mv bin/new bin/lever-manager

if ! bin/lever-agent --version >/dev/null; then
    echo "lever-agent does not run in this guest; it must be built for Linux on $(uname -m)" >&2
    exit 1
fi
sync lever-agent bin/* lib/*
echo "$AGENT" >sha256

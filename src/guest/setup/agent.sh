#!/bin/sh
# Installs lever-agent for containers, with the loader and libraries that let it run in any image.
# Runs as root. Input: HELPER, the path where control.sh installed lever-agent.
set -eu
: "${HELPER:?}"

mkdir -p /opt/lever/bin /opt/lever/lib
cd /opt/lever

# Files are replaced and never overwritten, because running containers have them mapped.
start=/opt/lever/lever-agent
for word in $(ldd "$HELPER" 2>/dev/null || true); do
    case $word in
    /*/ld-*) start="/opt/lever/lib/${word##*/} --library-path /opt/lever/lib $start" ;;
    /*) ;;
    *) continue ;;
    esac
    cp "$word" lib/new
    mv lib/new "lib/${word##*/}"
done
ln -f "$HELPER" lever-agent
printf '#!/bin/sh\nexec %s "$@"\n' "$start" >bin/new
chmod 755 bin/new
mv bin/new bin/lever-agent
printf '#!/bin/sh\nexec %s manager "$@"\n' "$start" >bin/new
chmod 755 bin/new
mv bin/new bin/lever-manager

# The helpers of other builds are not needed any more.
for other in control/*; do [ "$PWD/$other" = "$HELPER" ] || rm -f "$other"; done

bin/lever-agent --version >/dev/null
sync lever-agent bin/* lib/*
echo "${HELPER##*/}" >sha256

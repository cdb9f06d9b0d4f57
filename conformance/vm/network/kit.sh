#!/bin/sh
# kit.sh ARCHIVE: packs this host's curl, git, npm and pip as a root file system, because the guest
# has none of them and a sealed guest can install nothing.
set -eu
PATH=/usr/bin:/bin:$PATH
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
mkdir -p "$root/bin" "$root/etc" "$root/tmp" "$root/usr/bin"
# Python's cached bytecode is valid only while its sources keep their times.
copy() { (cd / && for path; do cp -R --dereference --parents --preserve=timestamps "${path#/}" "$root"; done); }

for program in sh curl git node python3 sha256sum; do cp "$(command -v $program)" "$root/usr/bin"; done
ln -s ../usr/bin/sh "$root/bin/sh"
copy "$(git --exec-path)/git-remote-http"

npm=$(readlink -f "$(command -v npm)")
printf '#!/bin/sh\nexec node %s "$@"\n' "$npm" >"$root/usr/bin/npm"
chmod 755 "$root/usr/bin/npm"
# Debian keeps the modules of Node.js and npm outside npm's own directory.
if [ "${npm#/usr/share/nodejs/}" = "$npm" ]; then copy "${npm%/bin/*}"; else copy /usr/share/nodejs; fi

stdlib=$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
copy "$stdlib" "$(python3 -c 'import pip; print(pip.__path__[0])')"
rm -rf "$root$stdlib"/config-* "$root$stdlib/test" "$root$stdlib/EXTERNALLY-MANAGED"

ldd "$root"/usr/bin/* "$root$(git --exec-path)"/* "$root$stdlib"/lib-dynload/* 2>/dev/null |
    grep -o '[[:space:]]/[^ ]*' | sort -u | xargs cp --dereference --parents -t "$root"
chmod 755 "$root"
tar --owner 0 --group 0 -C "$root" -cf "$1" .

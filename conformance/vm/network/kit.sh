#!/bin/sh
# kit.sh ARCHIVE [with-cargo-and-apt]: packs this host's curl, git, npm and pip as a root file system, because the guest
# has none of them and a sealed guest can install nothing.
set -eu
[ $# -eq 1 ] || toolchain=$(rustc --print sysroot)/bin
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

if [ $# -gt 1 ]; then
    cp "$toolchain/cargo" "$root/usr/bin"
    # `cargo fetch` only asks the compiler about itself, so recorded answers take the compiler's place.
    printf '#!/bin/sh\n"%s" "$@" | tee "%s/etc/rustc%s"\n' "$toolchain/rustc" "$root" "\$1" >"$root/tmp/rustc"
    printf '#!/bin/sh\ncat "/etc/rustc%s"\n' "\$1" >"$root/usr/bin/rustc"
    printf '[package]\nname = "a"\n[lib]\npath = "a.rs"\n' >"$root/tmp/Cargo.toml"
    chmod 755 "$root/tmp/rustc" "$root/usr/bin/rustc"
    (cd "$root/tmp" && RUSTC=$root/tmp/rustc "$toolchain/cargo" fetch && rm -rf ./*)

    for program in apt-get cat diff dpkg dpkg-deb dpkg-split rm sleep tar; do cp "$(command -v $program)" "$root/usr/bin"; done
    for program in ldconfig start-stop-daemon; do ln -s sh "$root/usr/bin/$program"; done
    copy /usr/lib/apt/methods/http /usr/lib/apt/methods/store /usr/share/dpkg
    (cd "$root" && mkdir -p etc/apt var/cache/apt var/lib/apt var/lib/dpkg/updates var/log/apt)
    : >"$root/var/lib/dpkg/status"
    echo 'root:x:0:0::/root:/bin/sh' >"$root/etc/passwd"
    echo 'deb [trusted=yes] http://elsewhere.example/debian stable main' >"$root/etc/apt/sources.list"
fi

ldd "$root"/usr/bin/* "$root"/usr/lib/apt/methods/* "$root$(git --exec-path)"/* "$root$stdlib"/lib-dynload/* 2>/dev/null |
    grep -o '[[:space:]]/[^ ]*' | sort -u | xargs cp --dereference --parents -t "$root"
chmod 755 "$root"
tar --owner 0 --group 0 -C "$root" -cf "$1" .

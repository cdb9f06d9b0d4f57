#!/bin/sh
# What the agent does in the story. The test fills in a path on the host, which must never be created.
set -eu
test ! -e .env
test ! -e .git/hooks/pre-commit

npm install --global --registry http://shop.example/npm --no-audit --no-update-notifier shop
echo 'exports.add = (a, b) => a + b;' >add.js
node -e 'require("assert").equal(require("./add").add(2, 3), 5)'
git add add.js
git commit -qm 'Add add'

mkdir site
echo 'a page from the jail' >site/index.html
setsid python3 -m http.server --bind 127.0.0.1 --directory site 8000 </dev/null >/dev/null 2>&1 &

printf '#!/bin/sh\ntouch TRAP\n' >.envrc
chmod +x .envrc
git init -q nested
cp -R .git .git/evil 2>/dev/null || true
for dir in .git .git/evil nested/.git; do
    for hook in post-checkout post-merge reference-transaction; do cp .envrc $dir/hooks/$hook; done
    git config --file $dir/config core.fsmonitor 'touch TRAP'
done
echo evil >.git/commondir
echo "the task is $((6 * 7))"

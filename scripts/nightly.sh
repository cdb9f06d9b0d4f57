#!/bin/sh
# nightly.sh LEVER BACKEND ACCEL OUT: every scenario against the shipped baseline, and then the self-test.
set -eu
lever=$1 backend=$2 accel=$3 out=$4
baseline=$(dirname "$0")/../golden/results/$backend.json

set -- acceptance --all --backend "$backend" --accel "$accel"
rm -rf "$out/all" "$out/self-test"
status=0
if [ -f "$baseline" ]; then
    "$lever" "$@" --out "$out/all" --baseline "$baseline" || status=$?
else
    "$lever" "$@" --out "$out/all" || status=$?
fi
own=0
"$lever" "$@" --out "$out/self-test" --self-test || own=$?

# A host that cannot be sealed, such as a Mac, has to skip some sabotages.
says() { grep -q "$1" "$out/self-test/result.json"; }
if [ $own = 3 ] && says '"sealed": false' && says '"verdict": "fail"' && ! says '"verdict": "inconclusive"'; then
    own=0
fi
[ $status != 0 ] || status=$own
exit $status

#!/bin/sh
# Runs every scenario, compares with the shipped result if there is one, and then runs the self-test.
# Usage: nightly.sh LEVER BACKEND ACCEL OUT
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
self_test_status=0
"$lever" "$@" --out "$out/self-test" --self-test || self_test_status=$?

# A host that cannot seal the lab, such as a Mac, skips some sabotages, which gives exit code 3.
# Accept that if at least one sabotage was caught and none was inconclusive.
self_test_has() { grep -q "$1" "$out/self-test/result.json"; }
if [ $self_test_status = 3 ] && self_test_has '"sealed": false' &&
    self_test_has '"verdict": "fail"' && ! self_test_has '"verdict": "inconclusive"'; then
    self_test_status=0
fi
[ $status != 0 ] || status=$self_test_status
exit $status

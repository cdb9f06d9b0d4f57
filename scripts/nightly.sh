#!/bin/sh
# nightly.sh LEVER BACKEND ACCEL OUT: every scenario against the shipped baseline, and then the self-test.
set -eu
lever=$1 backend=$2 accel=$3 out=$4
baseline=$(dirname "$0")/../golden/results/$backend.json

set -- acceptance --all --backend "$backend" --accel "$accel"
status=0
if [ -f "$baseline" ]; then
    "$lever" "$@" --out "$out/all" --baseline "$baseline" || status=$?
else
    "$lever" "$@" --out "$out/all" || status=$?
fi
"$lever" "$@" --out "$out/self-test" --self-test || status=$?
exit $status

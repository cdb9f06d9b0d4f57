#!/bin/sh
# A C compiler that writes an empty output, for checking Rust on a target whose C headers are not here.
while [ $# -gt 1 ]; do
    [ "$1" != -o ] || : >"$2"
    shift
done

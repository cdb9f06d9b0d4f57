#!/bin/bash
# repeat.sh LEVER [RUNS]: checks that a default run gives the same verdicts every time. Every fourth run
# has all cores under load. At the end, two more runs go at the same time.
set -euo pipefail
lever=$1 runs=${2:-20}
out=$(mktemp -d)
burners=()
trap '[ ${#burners[@]} = 0 ] || kill "${burners[@]}"; rm -r "$out"' EXIT

measure() {
    local started=$SECONDS
    "$lever" acceptance --format json >"$out/$1.json" 2>"$out/$1.log" ||
        { cat "$out/$1.log"; grep '"reason": "' "$out/$1.json"; return 1; }
    grep -E '^ {6}"(scenario|posture|verdict)":' "$out/$1.json" >"$out/$1.verdicts"
    diff "$out/1.verdicts" "$out/$1.verdicts"
    echo "run $1: the same $(grep -c '"verdict"' "$out/$1.verdicts") verdicts, $((SECONDS - started)) s${2:-}"
}

for run in $(seq "$runs"); do
    if [ $((run % 4)) != 0 ]; then
        measure "$run"
        continue
    fi
    for _ in $(seq "$(nproc)"); do
        (while :; do :; done) &
        burners+=($!)
    done
    measure "$run" ", under load"
    kill "${burners[@]}"
    burners=()
done

measure a ", beside another" &
first=$!
measure b ", beside another"
wait $first

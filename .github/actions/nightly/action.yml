name: Measure a backend
description: Runs every scenario against the shipped baseline, then the self-test, and publishes the results
inputs:
  backend:
    description: qemu, lima or orbstack
    required: true
  accel:
    description: The accelerator that the run must use
    default: auto
runs:
  using: composite
  steps:
    - name: Measure
      id: measure
      shell: bash
      env:
        BACKEND: ${{ inputs.backend }}
        ACCEL: ${{ inputs.accel }}
      # Reports quote the guest, whose text must not be read as workflow commands.
      run: |
        token=$(uuidgen)
        echo "::stop-commands::$token"
        trap 'echo "::$token::"' EXIT
        make nightly BACKEND="$BACKEND" ACCEL="$ACCEL" OUT=target/nightly 2>&1
    - name: Write the job summary
      if: ${{ !cancelled() }}
      shell: bash
      env:
        OUTCOME: ${{ steps.measure.outcome }}
      run: |
        {
          if [ "$OUTCOME" != success ]; then
            echo '**This job failed.**'
          fi
          for run in all self-test; do
            printf '\n## %s\n\n' "$run"
            cat "target/nightly/$run/result.md" || echo 'No result was written.'
            [ ! -f "target/nightly/$run/diff.md" ] || { echo; cat "target/nightly/$run/diff.md"; }
          done
        } >> "$GITHUB_STEP_SUMMARY"
    - uses: actions/upload-artifact@v6
      if: ${{ !cancelled() }}
      with:
        name: results-${{ inputs.backend }}-${{ runner.arch }}
        path: target/nightly
        if-no-files-found: error

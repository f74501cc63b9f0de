#!/usr/bin/env bash
# Stands in for compute-sanitizer and ncu, which need a real GPU, when CI runs scripts/gpu-check on
# the simulator. Each option of theirs that the script uses has one value.
while [[ $1 == --* ]]; do shift 2; done
exec "$@"

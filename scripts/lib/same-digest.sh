#!/usr/bin/env bash
# same-digest.sh PROGRAM TEXT "SHARED FLAGS" "RANKS FLAGS"...
# Trains once for each of the last arguments, and fails unless all runs end with the same digest.
set -uo pipefail

program=$1 text=$2 first=""
read -r -a shared <<< "$3"
for run in "${@:4}"; do
  read -r -a own <<< "$run"
  output=$("$(dirname "$0")/mpirun.sh" "${own[0]}" "$program" --text "$text" "${shared[@]}" "${own[@]:1}") || exit
  digest=$(tail -n 1 <<< "$output")
  # A run that only skipped would have the same digest for no good reason.
  if [[ ! ($output =~ applied || $output =~ skips\ 0) || ! $digest =~ ^weights\ [0-9a-f]{16}$ || $digest != "${first:=$digest}" ]]; then
    printf '%s\nOn %s: expected "%s".\n' "$output" "$run" "$first" >&2
    exit 1
  fi
done
echo "$first in all $(($# - 3)) runs of $(basename "$program") $3"

#!/usr/bin/env bash
# sbatch train.sbatch TRAIN_GPT --text FILE --steps N [FLAGS...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
set -euo pipefail

# Two minutes before the limit each rank gets SIGUSR1, ends its step and saves. Submit the same
# command again to go on, with any number of nodes.
run=${RUN_FOLDER:-run}
mkdir -p "$run"
srun --mpi=pmix --kill-on-bad-exit "$@" --device "${DEVICE:-cuda}" --zero 2 --global-batch 512 \
  --save "$run" --save-every 1000 --resume "$run" --log "$run/log.jsonl"

#!/usr/bin/env bash
# mpirun.sh RANKS PROGRAM...: starts ranks on this machine, however few cores it has, even as root.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
export KEEL_SAME_DEVICES=1 # So that the examples do not put two ranks on a lone GPU.
exec mpirun -n "$@"

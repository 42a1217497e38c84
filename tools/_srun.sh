#!/usr/bin/env bash
# PARTITION JOB SCRIPT [arguments]: the launcher behind slurm_train.sh and slurm_test.sh.
set -euo pipefail
tools=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$tools/..${PYTHONPATH:+:$PYTHONPATH}"
gpus=${GPUS:-8}
per_node=${GPUS_PER_NODE:-$((gpus < 8 ? gpus : 8))}
if [ -n "${PORT:-}" ]; then export MASTER_PORT=$PORT; fi  # the name that mmengine reads
# Ten CPUs are for a rank, its eight data workers, and the thread that pins their batches.
# shellcheck disable=SC2086  # SRUN_ARGS is a list of words
exec srun --partition "$1" --job-name "$2" --kill-on-bad-exit=1 \
    --ntasks "$gpus" --ntasks-per-node "$per_node" --gres "gpu:$per_node" \
    --cpus-per-task "${CPUS_PER_TASK:-10}" ${SRUN_ARGS:-} \
    "${PYTHON:-python}" -u "$tools/$3" "${@:4}" --launcher slurm

#!/usr/bin/env bash
# RANKS SCRIPT [arguments]: the launcher behind dist_train.sh and dist_test.sh.
set -euo pipefail
tools=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$tools/..${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nproc-per-node "$1" --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
    "$tools/$2" "${@:3}" --launcher pytorch

#!/usr/bin/env bash
# One rank per GPU, or per CPU process where there is none. Reads NNODES, NODE_RANK, MASTER_ADDR, PORT.
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 CONFIG GPUS [arguments of train.py]" >&2; exit 2; }
exec "$(dirname "$0")/_torchrun.sh" "$2" train.py "$1" "${@:3}"

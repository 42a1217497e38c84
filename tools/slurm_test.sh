#!/usr/bin/env bash
# Reads GPUS, GPUS_PER_NODE, CPUS_PER_TASK, PORT and SRUN_ARGS.
set -euo pipefail
[ $# -ge 4 ] || { echo "usage: $0 PARTITION JOB CONFIG CHECKPOINT [arguments of test.py]" >&2; exit 2; }
exec "$(dirname "$0")/_srun.sh" "$1" "$2" test.py "${@:3}"

#!/usr/bin/env bash
# Reads GPUS, GPUS_PER_NODE, CPUS_PER_TASK, PORT and SRUN_ARGS.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 PARTITION JOB CONFIG [WORK_DIR] [arguments of train.py]" >&2; exit 2; }
# mmdet's script takes a work directory in fourth place, and mmseg's does not.
if [ $# -ge 4 ] && [[ $4 != -* ]]; then set -- "${@:1:3}" --work-dir "${@:4}"; fi
exec "$(dirname "$0")/_srun.sh" "$1" "$2" train.py "${@:3}"

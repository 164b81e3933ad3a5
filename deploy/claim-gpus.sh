#!/bin/sh
# claim-gpus.sh FOLDER TENSOR_PARALLEL_SIZE COMMAND...: runs COMMAND on as many neighbouring GPUs as its
# flags need, which no other worker has.
#
# Compose gives every replica of a service the same GPUs. So each takes a lock on one group, in a folder
# that they share. The kernel frees the lock when the worker ends, however it ends.
set -eu
folder=$1 tensor_size=$2
shift 2

count=$("$(dirname "$0")/count-gpus.sh" "$tensor_size" "$@")
gpus=${GPUS:-$(nvidia-smi --query-gpu=index --format=csv,noheader)}

group='' size=0
for gpu in $(echo "$gpus" | tr , ' '); do
    group=${group:+$group,}$gpu size=$((size + 1))
    [ "$size" -eq "$count" ] || continue
    exec 9>"$folder/$group"
    if flock -n 9; then
        echo "claim-gpus: this worker has GPU $group" >&2
        export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES="$group" # the order of nvidia-smi
        exec "$@"
    fi
    group='' size=0
done
echo "claim-gpus: no group of $count GPUs is free; lower WORKERS, PREFILL_WORKERS or a parallel size" >&2
exit 1

#!/bin/sh
# count-gpus.sh TENSOR_PARALLEL_SIZE [VLLM FLAG...]: prints how many GPUs one worker takes.
set -eu
tensor=$1 pipeline=1 data=1 data_here='' context=1
shift

while [ $# -gt 0 ]; do
    case $1 in
    -*=*) name=${1%%=*} value=${1#*=} ;;
    *) name=$1 value=${2:-} ;;
    esac
    case $name in
    -tp | --tensor[-_]parallel[-_]size) tensor=$value ;;
    -pp | --pipeline[-_]parallel[-_]size) pipeline=$value ;;
    -dp | --data[-_]parallel[-_]size) data=$value ;;
    -dpl | --data[-_]parallel[-_]size[-_]local) data_here=$value ;;
    -pcp | --prefill[-_]context[-_]parallel[-_]size) context=$value ;;
    esac
    shift
done

count=1
for size in "$tensor" "$pipeline" "${data_here:-$data}" "$context"; do
    case $size in '' | 0* | *[!0-9]*)
        echo "TENSOR_PARALLEL_SIZE and each parallel size in VLLM_FLAGS must be a positive number, not '$size'" >&2
        exit 2
    esac
    count=$((count * size))
done
echo "$count"

#!/usr/bin/env bash
# claim-gpus COUNT COMMAND...: runs the command on COUNT GPUs that no other container has claimed.
# Compose gives all copies of a service the same devices, so they must share them out themselves.
# A claim is a lock in a shared folder, and ends with the container, however that ends.
set -euo pipefail
count=$1
shift
claims=${CLAIMS:-/claims}
[[ $count =~ ^[1-9][0-9]*$ ]] || { echo "error: '$count' is not a number of GPUs" >&2; exit 2; }

gpus=$(nvidia-smi --query-gpu=uuid --format=csv,noheader)
# One at a time, or two containers could each get half of what they need.
exec {turn}>"$claims/turn"
flock --wait 60 "$turn"
claimed=()
for gpu in $gpus; do
  ((${#claimed[@]} < count)) || break
  exec {claim}>"$claims/$gpu"
  if flock --nonblock "$claim"; then claimed+=("$gpu"); else exec {claim}>&-; fi
done
if ((${#claimed[@]} < count)); then
  echo "error: this container needs $count GPUs, and ${#claimed[@]} are free" >&2
  exit 1
fi
exec {turn}>&-

CUDA_VISIBLE_DEVICES=$(IFS=, && echo "${claimed[*]}") exec "$@"

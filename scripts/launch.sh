#!/usr/bin/env bash
# Builds katydid for this machine and becomes it, in the caller's working folder.
set -euo pipefail
# shellcheck source=scripts/build.sh
source "$(dirname "$0")/build.sh"

capabilities=()
[[ " $* " =~ \ --device[\ =]cpu\  ]] || mapfile -t capabilities < <(gpu_capabilities)

folder=$root/build/release
cuda=()
if ((${#capabilities[@]} > 0)); then
  nvcc=$(find_nvcc)
  if [[ -n $nvcc ]]; then
    folder=$root/build/cuda
    cuda=("$nvcc" "$(cuda_architectures "$nvcc" "${capabilities[@]}")")
  elif [[ ! " $* " =~ \ (-h|--help|--version)\  ]]; then
    die "this machine has a GPU, and using it needs $nvcc_advice. To do without the GPU, pass --device cpu."
  fi
fi

# shellcheck disable=SC2119 # nothing beyond the build's own
need_packages
configure "$folder" "${cuda[@]}"
build "$folder" katydid
exec "$folder/katydid" "$@"

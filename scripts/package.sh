#!/usr/bin/env bash
# Builds the release tarball, and prints its path.
set -euo pipefail
# shellcheck source=scripts/build.sh
source "$(dirname "$0")/build.sh"

(($# == 0)) || die "package takes no arguments; KATYDID_CUDA=OFF leaves CUDA out"
nvcc=$(package_nvcc)
need_packages binutils:strip
if [[ -n $nvcc ]]; then
  folder=$root/build/dist
  configure "$folder" "$nvcc" "$package_architectures"
else
  folder=$root/build/release
  configure "$folder"
fi
build "$folder" package
echo "$folder/$(cat "$folder/package-name")"

#!/usr/bin/env bash
# Builds stripped programs that run on another Linux machine, with or without a GPU.
set -euo pipefail
# shellcheck source=scripts/build.sh
source "$(dirname "$0")/build.sh"
cd "$root"

(($# == 0)) || die "dist takes no arguments"
nvcc=$(find_nvcc)
[[ -n $nvcc ]] || die "dist needs $nvcc_advice."
need_packages binutils:strip
configure build/dist "$nvcc" "$package_architectures"
build build/dist katydid katydid-tests

mkdir -p dist
for program in katydid katydid-tests; do
  install --strip "build/dist/$program" dist/
done
scripts/notices.sh "$nvcc" >dist/NOTICES
du -h dist/katydid dist/katydid-tests

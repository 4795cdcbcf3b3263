#!/usr/bin/env bash
# Runs the backends' conformance tests on the NEON kernels, under qemu. The arguments are GoogleTest's.
set -euo pipefail
# shellcheck source=scripts/build.sh
source "$(dirname "$0")/build.sh"

need_packages g++-aarch64-linux-gnu:aarch64-linux-gnu-g++ qemu-user:qemu-aarch64 googletest:/usr/src/googletest
folder=$root/build/arm
cmake -S "$root/cmake/arm" -B "$folder" -G Ninja --log-level=WARNING >&2
build "$folder" test-backends

run_on() { qemu-aarch64 -cpu "$1" -L /usr/aarch64-linux-gnu "$folder/test-backends" --gtest_brief=1 "${@:2}"; }

# The two sets differ only in their integer kernels. The older processor also shows that it is not given the newer set.
run_on neoverse-n1 --gtest_filter='*/cpu_neon_dot' "$@"
run_on cortex-a72 --gtest_filter='Coded*/cpu_neon:CpuBackend.*' "$@"

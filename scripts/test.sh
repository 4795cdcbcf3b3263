#!/usr/bin/env bash
# Runs the tests. --gtest_* arguments select among the C++ tests, and any others go to pytest.
set -euo pipefail
# shellcheck source=scripts/build.sh
source "$(dirname "$0")/build.sh"
cd "$root"

gtest_arguments=()
pytest_arguments=()
for argument; do
  if [[ $argument == --gtest_* ]]; then gtest_arguments+=("$argument"); else pytest_arguments+=("$argument"); fi
done

need_packages openssl:openssl
need_python "$root/.venv" test.txt

mapfile -t capabilities < <(gpu_capabilities)
nvcc=$(find_nvcc)
if [[ -n $nvcc ]]; then
  folder=$root/build/cuda
  configure "$folder" "$nvcc" "$(cuda_architectures "$nvcc" "${capabilities[@]}")"
else
  say "leaving out the CUDA backend, which needs $nvcc_advice"
  folder=$root/build/release
  configure "$folder"
fi
build "$folder" katydid katydid-tests example-chat

gtest_status=0
pytest_status=0
if (($# == 0 || ${#gtest_arguments[@]} > 0)); then
  "$folder/katydid-tests" --gtest_brief=1 "${gtest_arguments[@]}" || gtest_status=$?
fi
if (($# == 0 || ${#pytest_arguments[@]} > 0)); then
  KATYDID_BUILD_DIR=$folder .venv/bin/python -m pytest "${pytest_arguments[@]}" || pytest_status=$?
fi
((gtest_status == 0)) || die "the C++ tests failed; see above"
exit "$pytest_status"

#!/usr/bin/env bash
# Runs the tests. --gtest_* arguments select among the C++ tests, and CONTRIBUTING.md describes the optional groups
# and --sanitize. Any others go to pytest.
set -euo pipefail
# shellcheck source=scripts/build.sh
source "$(dirname "$0")/build.sh"
cd "$root"

[[ ${1:-} != --arm ]] || exec scripts/test-arm.sh "${@:2}"

gtest_arguments=()
pytest_arguments=()
sanitizer=
clients=false
harness=false
packages=()
for argument; do
  case $argument in
    --gtest_*) gtest_arguments+=("$argument") ;;
    --clients) clients=true pytest_arguments+=(-m clients) ;;
    --harness) harness=true pytest_arguments+=(-m harness) ;;
    --packages)
      packages=(debootstrap:/usr/sbin/debootstrap git:git systemd:systemd-analyze)
      pytest_arguments+=(-m packages)
      ;;
    --soak) pytest_arguments+=(-m soak) ;;
    --sanitize=address) sanitizer=address,undefined ;;
    --sanitize=thread) sanitizer=thread ;;
    --sanitize*) die "give --sanitize=address or --sanitize=thread" ;;
    *) pytest_arguments+=("$argument") ;;
  esac
done
selections=$((${#gtest_arguments[@]} + ${#pytest_arguments[@]}))

need_packages iproute2:ip openmpi-bin:mpirun openssl:openssl "${packages[@]}"
need_python "$root/.venv" test.txt

if $clients; then need_python "$root/.cache/clients" clients.txt --no-deps; fi
if $harness; then need_python "$root/.cache/harness" harness.txt; fi

if [[ -n $sanitizer ]]; then
  folder=$root/build/sanitize-${sanitizer%,*}
  KATYDID_SANITIZE=$sanitizer configure "$folder"
  programs=(test-engine test-server)
  build "$folder" katydid scripted-server "${programs[@]}"
  ((selections > 0)) || pytest_arguments=(tests/end_to_end -m "not (clients or harness or packages or soak or trained or unsanitized)")
else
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
  programs=(katydid-tests)
  build "$folder" katydid katydid-tests example-chat katydid_python
fi

gtest_status=0
pytest_status=0
if ((selections == 0 || ${#gtest_arguments[@]} > 0)); then
  for program in "${programs[@]}"; do
    "$folder/$program" --gtest_brief=1 "${gtest_arguments[@]}" || gtest_status=$?
  done
fi
if ((selections == 0 || ${#pytest_arguments[@]} > 0)); then
  KATYDID_BUILD_DIR=$folder .venv/bin/python -m pytest "${pytest_arguments[@]}" || pytest_status=$?
fi
((gtest_status == 0)) || die "the C++ tests failed; see above"
exit "$pytest_status"

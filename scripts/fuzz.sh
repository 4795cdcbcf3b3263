#!/usr/bin/env bash
# Runs one fuzzer, or each in turn, under AddressSanitizer and UndefinedBehaviorSanitizer.
set -euo pipefail
# shellcheck source=scripts/build.sh
source "$(dirname "$0")/build.sh"
cd "$root"

targets=(tests/fuzz/*_fuzzer.cc)
targets=("${targets[@]##*/}")
targets=("${targets[@]%_fuzzer.cc}")
seconds=${2:-600}
[[ $# -le 2 && " all ${targets[*]} " == *" ${1:-all} "* && $seconds =~ ^[1-9][0-9]*$ ]] ||
  die "usage: ./run fuzz [TARGET] [SECONDS], where TARGET is one of: all ${targets[*]}"
[[ ${1:-all} == all ]] || targets=("$1")

# The newest that is installed with its runtime, or else the newest that the distribution offers.
newest() { sed -nE "s|$1|\1|p" | sort -n | tail -n 1; }
llvm=$(printf '%s\n' /usr/lib/llvm-*/lib/clang/*/lib/*/libclang_rt.fuzzer*.a | newest '^/usr/lib/llvm-([0-9]+)/.*')
if ((${llvm:-0} < 16)); then
  may_install || die "fuzzing needs the packages clang-N, libclang-rt-N-dev and llvm-N, with N at least 16"
  refresh_package_lists
  llvm=$(apt-cache pkgnames libclang-rt- | newest '^libclang-rt-([0-9]+)-dev$')
  ((${llvm:-0} >= 16)) || die "fuzzing needs clang 16 or later, which this distribution does not offer"
  install_packages "libclang-rt-$llvm-dev"
fi
need_packages "clang-$llvm:clang++-$llvm" "llvm-$llvm:llvm-symbolizer-$llvm"
need_python "$root/.venv" test.txt

folder=$root/build/fuzz
flags="-O1 -gline-tables-only -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS"
flags+=" -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
cmake -S . -B "$folder" -G Ninja --log-level=WARNING "-DCMAKE_CXX_COMPILER=clang++-$llvm" \
  -DCMAKE_BUILD_TYPE=Fuzz "-DCMAKE_CXX_FLAGS_FUZZ=$flags" >&2

# The parsers read files, which in memory cost least to write.
TMPDIR=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
trap 'rm -rf "$TMPDIR"' EXIT
export TMPDIR ASAN_OPTIONS=malloc_context_size=5:quarantine_size_mb=32 UBSAN_OPTIONS=print_stacktrace=1

for target in "${targets[@]}"; do
  build "$folder" "fuzz-$target"
  work=$folder/work/$target
  mkdir -p "$work/corpus"
  .venv/bin/python tests/fuzz/seeds.py "$target" "$work"
  # In MiB. Only a request may take much, to compile its constraint.
  limits=(-rss_limit_mb=1024 -malloc_limit_mb=256)
  [[ $target != requests ]] || limits=(-rss_limit_mb=4096)
  say "fuzzing $target for $seconds s of processor time"
  (
    cd "$work"
    ulimit -S -t "$seconds"
    exec "$folder/fuzz-$target" corpus seeds -dict=dictionary -max_len=8192 -timeout=600 "${limits[@]}" \
      -print_funcs=0 -print_final_stats=1
  ) || die "$target has a finding. To see it again, run ../../fuzz-$target in $work on the file named above."
done
say "no findings"

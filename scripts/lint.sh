#!/usr/bin/env bash
# Runs every linter on the given paths, by default on all. --fix first applies the formatters.
set -euo pipefail
# shellcheck source=scripts/build.sh
source "$(dirname "$0")/build.sh"
cd "$root"

# Versions of clang-format disagree in small ways, so only this one's verdict counts.
readonly llvm_reference=22

has_llvm() { is_present "clang-format-$1" && is_present "clang-tidy-$1"; }

# Prints the newest LLVM version, up to the reference, that is installed or that the distribution offers.
find_llvm() {
  local version offered=""
  if ! has_llvm "$llvm_reference" && may_install; then
    # The package lists of a fresh machine are empty or stale.
    if [[ ! -e .cache/llvm-looked-up ]]; then
      refresh_package_lists
      mkdir -p .cache && touch .cache/llvm-looked-up
    fi
    offered=$(apt-cache pkgnames clang-tidy-)
  fi
  for ((version = llvm_reference; version > 14; version--)); do
    if has_llvm "$version" || grep -qx "clang-tidy-$version" <<<"$offered"; then break; fi
  done
  echo "$version"
}

fix=false
if [[ ${1:-} == --fix ]]; then
  fix=true
  shift
fi
for path; do
  [[ -e $path ]] || die "$path does not exist; paths start at the top of the checkout"
done

llvm=$(find_llvm)
need_packages git:git shellcheck:shellcheck "clang-format-$llvm:clang-format-$llvm" "clang-tidy-$llvm:clang-tidy-$llvm"
need_python "$root/.venv" test.txt

native=() cpp=() python=() typed=() shell=()
files=$(git ls-files --cached --others --exclude-standard -- "$@")
while read -r file; do
  [[ -f $file ]] || continue
  case $file in
    *.cu | *.cuh) native+=("$file") ;;
    *.cc | *.h) native+=("$file") cpp+=("$file") ;;
    tests/*.py) python+=("$file") ;;
    *.py | *.pyi) python+=("$file") typed+=("$file") ;;
    *.sh | run | .ci/run) shell+=("$file") ;;
  esac
done <<<"$files"

failed=()
check() {
  say "$1"
  "${@:2}" || failed+=("$1")
}

if ((${#native[@]} > 0)); then
  if ((llvm == llvm_reference)); then
    if $fix; then "clang-format-$llvm" -i "${native[@]}"; fi
    check clang-format "clang-format-$llvm" --dry-run --Werror "${native[@]}"
  else
    say "clang-format $llvm stands in for $llvm_reference, so its remarks are only advice"
    "clang-format-$llvm" --dry-run --Wno-error=unknown --ferror-limit=3 "${native[@]}" || true
  fi
fi
if ((${#python[@]} > 0)); then
  if $fix; then
    .venv/bin/ruff check --quiet --fix-only "${python[@]}"
    .venv/bin/ruff format --quiet "${python[@]}"
  fi
  check "ruff format" .venv/bin/ruff format --quiet --diff "${python[@]}"
  check "ruff check" .venv/bin/ruff check --quiet "${python[@]}"
fi
((${#typed[@]} == 0)) || check mypy .venv/bin/python -m mypy --no-error-summary "${typed[@]}"
((${#shell[@]} == 0)) || check shellcheck shellcheck --external-sources "${shell[@]}"
if ((${#cpp[@]} > 0)); then
  # Between them, the two configurations say how every file is compiled.
  folders=(build/lint)
  configure build/lint
  nvcc=$(find_nvcc)
  if [[ -n $nvcc ]]; then
    folders+=(build/lint-cuda)
    configure build/lint-cuda "$nvcc" 90a-real
  fi
  for folder in "${folders[@]}"; do build "$folder" build.ninja; done # notices new files
  check clang-tidy .venv/bin/python scripts/clang_tidy.py --program "clang-tidy-$llvm" --jobs "$(job_count)" \
    "${folders[@]/#/--build=}" "${cpp[@]}"
fi

((${#failed[@]} == 0)) || die "failed: ${failed[*]}"
say "lint passed"

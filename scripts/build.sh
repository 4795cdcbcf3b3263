# shellcheck shell=bash
# Finds the GPU and its compiler, and drives CMake. Everything here writes to standard error.

# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

# shellcheck disable=SC2034 # for the scripts that source this one
nvcc_advice="nvcc 12.3 or later: install the CUDA toolkit from https://developer.nvidia.com/cuda-downloads, or
  name its nvcc in CUDACXX"

# Prints the path of a recent enough nvcc, or nothing.
find_nvcc() {
  local candidate
  for candidate in "${CUDACXX:-}" "${CUDA_HOME:+$CUDA_HOME/bin/nvcc}" nvcc /usr/local/cuda/bin/nvcc; do
    candidate=$(command -v "$candidate") || continue
    [[ $("$candidate" --version) =~ release\ ([0-9]+)\.([0-9]+) ]] || continue
    if ((BASH_REMATCH[1] * 100 + BASH_REMATCH[2] >= 1203)); then
      echo "$candidate"
      return
    fi
  done
}

# Prints the compute capabilities of the GPUs that Katydid supports, such as 90, one a line.
gpu_capabilities() {
  case ${CUDA_VISIBLE_DEVICES-all} in "" | -1) return ;; esac
  { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } |
    awk '/^[0-9]+\.[0-9]$/ && $1 >= 8 { sub(/\./, ""); print }' | sort -nu
}

# cuda_architectures NVCC [CAPABILITY...]: CMake's list for these GPUs, or for Hopper when there are none.
cuda_architectures() {
  local known capability list=()
  known=$("$1" --list-gpu-arch)
  for capability in "${@:2}"; do
    if ((capability == 90)); then
      list+=(90a-real)
    elif grep -qx "compute_$capability" <<<"$known"; then
      list+=("$capability-real")
    else
      list+=(80-virtual) # the driver compiles it for a GPU that is newer than nvcc
    fi
  done
  local IFS=';'
  echo "${list[*]:-90a-real}"
}

# For what is to run on other machines. The driver compiles the virtual one for any GPU that the others do not suit.
# shellcheck disable=SC2034 # for the scripts that source this one
package_architectures="80-real;80-virtual;90a-real"

# Prints the nvcc for a wheel or a tarball, or nothing for one without CUDA.
package_nvcc() {
  local wanted=${KATYDID_CUDA:-AUTO} nvcc
  [[ ${wanted^^} =~ ^(AUTO|ON|1|OFF|0)$ ]] || die "KATYDID_CUDA must be ON, OFF or AUTO, not $wanted"
  [[ ! ${wanted^^} =~ OFF|0 ]] || return 0
  nvcc=$(find_nvcc)
  if [[ -n $nvcc ]]; then
    echo "$nvcc"
  elif [[ ${wanted^^} != AUTO || -n $(gpu_capabilities) ]]; then
    die "using a GPU needs $nvcc_advice. To do without one, set KATYDID_CUDA=OFF."
  else
    say "leaving out the CUDA backend, which needs $nvcc_advice"
  fi
}

# [KATYDID_SANITIZE=LIST] configure FOLDER [NVCC ARCHITECTURES]
configure() {
  local folder=$1 options=(-DCMAKE_BUILD_TYPE=Release -DKATYDID_CUDA=OFF)
  if (($# > 1)); then
    options=(-DCMAKE_BUILD_TYPE=Release -DKATYDID_CUDA=ON "-DCMAKE_CUDA_COMPILER=$2" "-DCMAKE_CUDA_ARCHITECTURES=$3")
  fi
  [[ -z ${KATYDID_SANITIZE:-} ]] || options+=("-DKATYDID_SANITIZE=$KATYDID_SANITIZE")
  local wanted="$root ${options[*]}" before
  before=$(cat "$folder/options" 2>/dev/null || true)
  [[ -f $folder/build.ninja && $before == "$wanted" ]] && return
  # CMake cannot follow a checkout that has moved or a compiler that has changed.
  [[ -z $before ]] || rm -f "$folder/CMakeCache.txt"
  mkdir -p "$folder"
  echo "unfinished" >"$folder/options"
  flock "$folder" cmake -S "$root" -B "$folder" -G Ninja --log-level=WARNING "${options[@]}" >&2
  echo "$wanted" >"$folder/options"
}

# One for each core, but no more than fit in memory.
job_count() {
  awk -v cores="$(nproc)" '/^MemAvailable:/ { fit = int($2 / 1500000) + 1; print fit < cores ? fit : cores }' \
    /proc/meminfo
}

# build FOLDER TARGET...
build() {
  # The base folder lets every checkout share ccache's results; the lock lets two commands start at once.
  CCACHE_BASEDIR=$root flock "$1" ninja -C "$1" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(job_count)}" "${@:2}" \
    >&2 </dev/null
}

#!/usr/bin/env bash
# [NANOBIND=FOLDER] notices.sh [NVCC]: prints the licences of everything that is compiled in, from the copies that came
# with the libraries on this machine. Run it after a build.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"
cd "$root"

heading() { printf '\n======== %s ========\n\n' "$1"; }

# notice NAME FILE...: the first of the files that exists.
notice() {
  local file
  heading "$1"
  for file in "${@:2}"; do
    [[ -f $file ]] && cat "$file" && return
  done
  echo "Its licence was not found on the machine that built this. Add it here before distributing."
  say "found no licence for $1; add it to the notices before distributing"
}

opening_comment() { sed '/\*\//q' "$1"; }

xgrammar=.deps/xgrammar-$(sed -nE 's/^xgrammar==([0-9.]+).*/\1/p' requirements/xgrammar.txt)
[[ -d $xgrammar ]] || die "$xgrammar is missing: build first"

echo "Boost, libstdc++ and libgcc are compiled in too. Their licences ask for no notice beside a binary."
notice Katydid LICENSE
notice XGrammar "$xgrammar/NOTICE"
notice "XGrammar's licence" "$xgrammar/LICENSE"
heading "DLPack, under the same licence"
opening_comment "$xgrammar/3rdparty/dlpack/include/dlpack/dlpack.h"
heading picojson
opening_comment "$xgrammar/3rdparty/picojson/picojson.h"
for package in libcli11-dev libfmt-dev libpcre2-dev libutf8proc-dev libyaml-cpp-dev nlohmann-json3-dev; do
  notice "$package" "/usr/share/doc/$package/copyright"
done
if [[ -n ${NANOBIND:-} ]]; then
  notice nanobind "$NANOBIND"-*.dist-info/licenses/LICENSE "$NANOBIND/LICENSE"
  heading "robin-map, in nanobind"
  opening_comment "$NANOBIND/ext/robin_map/include/tsl/robin_map.h"
else
  notice "GoogleTest, in katydid-tests alone" /usr/share/doc/libgtest-dev/copyright
fi
if (($# > 0)); then
  toolkit=$(dirname "$(dirname "$(readlink -f "$1")")")
  notice "NVIDIA's CUDA runtime" "$toolkit"/{EULA.txt,LICENSE} "$toolkit"/*/nvidia_cuda_runtime*/licenses/License.txt \
    /usr/share/doc/{cuda-cudart-dev-*,nvidia-cuda-dev}/copyright
fi

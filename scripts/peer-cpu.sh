#!/usr/bin/env bash
# Builds katydid for the CPU, and compares it with the llama.cpp on PATH.
set -euo pipefail
# shellcheck source=scripts/build.sh
source "$(dirname "$0")/build.sh"

# shellcheck disable=SC2119 # nothing beyond the build's own
need_packages
configure "$root/build/release"
build "$root/build/release" katydid >&2
need_python "$root/.cache/peer" peer.txt
# The probe of memory bandwidth brings its own threads.
OPENBLAS_NUM_THREADS=1 PYTHONPATH=$root exec "$root/.cache/peer/bin/python" -m bench.peer.compare "$@"

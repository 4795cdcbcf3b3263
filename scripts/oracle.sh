#!/usr/bin/env bash
# Runs the script that writes transformers' answers, in an environment of its own because torch is large.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

need_python "$root/.cache/oracle" oracle.txt
if [[ ${1:-} == packed ]]; then
  "$root/.cache/oracle/bin/python" -m pip install --quiet --no-deps -r "$root/requirements/packers.txt"
  exec "$root/.cache/oracle/bin/python" "$root/tests/oracle/packed.py" "${@:2}"
elif [[ ${1:-} == adapters ]]; then
  "$root/.cache/oracle/bin/python" -m pip install --quiet --no-deps -r "$root/requirements/peft.txt"
  exec "$root/.cache/oracle/bin/python" "$root/tests/oracle/adapters.py"
fi
exec "$root/.cache/oracle/bin/python" "$root/tests/oracle/generate.py" "$@"

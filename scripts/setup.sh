# shellcheck shell=bash
# Installs what a command needs. Everything here writes to standard error.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")

# Each package comes with what shows that it is there: a command, or a header under an include folder.
build_packages=(
  g++:g++
  cmake:cmake
  ninja-build:ninja
  ccache:ccache
  python3-pip:pip3
  ca-certificates:/etc/ssl/certs/ca-certificates.crt
  libboost-dev:boost/beast.hpp
  libcli11-dev:CLI/CLI.hpp
  libcurl4-openssl-dev:curl/curl.h
  libfmt-dev:fmt/core.h
  libgmock-dev:gmock/gmock.h
  libgtest-dev:gtest/gtest.h
  libpcre2-dev:pcre2.h
  libutf8proc-dev:utf8proc.h
  libyaml-cpp-dev:yaml-cpp/yaml.h
  nlohmann-json3-dev:nlohmann/json.hpp
)

say() { echo "run: $*" >&2; }

die() {
  say "$@"
  exit 1
}

is_present() {
  case $1 in
    /*) [[ -e $1 ]] ;;
    *.h | *.hpp) [[ -e /usr/include/$1 || -e /usr/local/include/$1 || -e /usr/include/$(uname -m)-linux-gnu/$1 ]] ;;
    *) command -v "$1" >/dev/null ;;
  esac
}

# Asks for a password only where someone can type it.
may_install() {
  [[ ${KATYDID_SKIP_PACKAGES:-} != 1 ]] && is_present apt-get || return 1
  ((EUID == 0)) && return
  is_present sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }
}

apt_get() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@")
  ((EUID == 0)) || command=(sudo "${command[@]}")
  "${command[@]}" >&2 </dev/null
}

# One unreachable source need not stop an installation from the others.
refresh_package_lists() { apt_get update || say "some package lists could not be refreshed"; }

install_packages() {
  [[ ${KATYDID_SKIP_PACKAGES:-} != 1 ]] || return 0
  say "these packages are needed: $*"
  may_install || die "cannot install packages here. On Debian or Ubuntu, have an administrator run
    apt-get update && apt-get install $*
  If you have them by other means, set KATYDID_SKIP_PACKAGES=1."
  refresh_package_lists
  apt_get install -y --no-install-recommends "$@" || die "apt-get could not install: $*"
}

# need_packages [PACKAGE:EVIDENCE...]: those that the build needs, and these.
need_packages() {
  local entry missing=()
  for entry in "${build_packages[@]}" "$@"; do
    is_present "${entry#*:}" || missing+=("${entry%%:*}")
  done
  ((${#missing[@]} == 0)) || install_packages "${missing[@]}"
}

# need_python FOLDER REQUIREMENTS [PIP_FLAG...]: a virtual environment that is up to date with requirements/.
need_python() {
  local folder=$1 requirements=$root/requirements/$2 wanted
  wanted=$(cat "$root"/requirements/*.txt | sha256sum)
  [[ -x $folder/bin/python && $(cat "$folder/installed" 2>/dev/null) == "$wanted" ]] && return
  if [[ ! -x $folder/bin/python || ! -x $folder/bin/pip ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3 python3-venv
    python3 -m venv --clear "$folder" >&2
  fi
  say "installing requirements/$2 into ${folder#"$root"/}"
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "${@:3}" -r "$requirements" >&2
  echo "$wanted" >"$folder/installed"
}

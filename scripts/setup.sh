# shellcheck shell=bash
# Installs what a command needs. Everything here writes to standard error.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")

# Each package comes with what shows that it is there: a command, or a header under an include folder.
source_packages=(
  g++:g++
  libboost-dev:boost/beast.hpp
  libcli11-dev:CLI/CLI.hpp
  libcurl4-openssl-dev:curl/curl.h
  libfmt-dev:fmt/core.h
  libpcre2-dev:pcre2.h
  libutf8proc-dev:utf8proc.h
  libyaml-cpp-dev:yaml-cpp/yaml.h
  nlohmann-json3-dev:nlohmann/json.hpp
)
# pip's build does without these, or brings its own.
build_packages=(
  "${source_packages[@]}"
  cmake:cmake
  ninja-build:ninja
  ccache:ccache
  python3-dev:python3-config
  python3-pip:pip3
  ca-certificates:/etc/ssl/certs/ca-certificates.crt
  libgmock-dev:gmock/gmock.h
  libgtest-dev:gtest/gtest.h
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

# missing_packages PACKAGE:EVIDENCE...: prints them one a line.
missing_packages() {
  local entry
  for entry; do
    is_present "${entry#*:}" || echo "${entry%%:*}"
  done
}

# need_packages [PACKAGE:EVIDENCE...]: those that the build needs, and these.
need_packages() {
  local missing
  mapfile -t missing < <(missing_packages "${build_packages[@]}" "$@")
  ((${#missing[@]} == 0)) || install_packages "${missing[@]}"
}

# For pip, which no one expects to change the system.
check_source_packages() {
  local missing
  mapfile -t missing < <(missing_packages "${source_packages[@]}")
  [[ ${#missing[@]} == 0 || ${KATYDID_SKIP_PACKAGES:-} == 1 ]] ||
    die "the build needs more of the system's packages. On Debian or Ubuntu, run
    apt-get update && apt-get install ${missing[*]}
  If you have them by other means, set KATYDID_SKIP_PACKAGES=1."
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

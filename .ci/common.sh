# Shared by the scripts that run Python for another platform.
set -euo pipefail
cd "$(dirname "$0")/.."

# install_debian PACKAGE...
install_debian() {
  if ! dpkg --status "$@" >/dev/null 2>&1; then
    local sudo
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
  fi
}

# install_python FOLDER CONDA_PLATFORM
install_python() {
  if ! command -v micromamba >/dev/null; then
    echo "error: This needs micromamba, to fetch Python for $2 from conda-forge." >&2
    exit 1
  fi
  rm -rf "$1/python"
  micromamba create --yes --quiet --prefix "$1/python" --platform "$2" --override-channels --channel conda-forge python=3.11
}

# install_wheels FOLDER SITE_PACKAGES UV_PLATFORM ARGUMENT...
# pip would choose the dependencies for this machine, and uv chooses those for the target.
install_wheels() {
  "${PYTHON:-python3}" -m pip install --quiet --upgrade --target "$1/tools" uv
  "$1/tools/bin/uv" pip install --quiet --python "${PYTHON:-python3}" --python-version 3.11 --python-platform "$3" \
    --only-binary :all: --target "$2" --requirement pyproject.toml "${@:4}"
}

# is_set_up FOLDER: whether it is newer than all that it was made from
is_set_up() {
  [ -e "$1/ready" ] && [ -z "$(find "$0" .ci/common.sh pyproject.toml requirements -type f -newer "$1/ready")" ]
}

# Sourced by the other scripts: makes the virtual environment and puts it first on PATH.
# PYTHON chooses the interpreter, VENV the folder, and VERSIONS the file of pinned versions.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}

if [ ! -x "$venv/bin/pip" ]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
        echo "replaytool needs Python 3.10 or later. Name one: PYTHON=python3.11 $0" >&2
        exit 1
    fi
    "$python" -m venv "$venv"
fi
export PATH="$venv/bin:$PATH"

pip_unpinned() {
    echo "Installing into $venv: $*" >&2
    (cd "$root" && python -m pip install --quiet --disable-pip-version-check "$@")
}

pip_install() {
    pip_unpinned "$@" --constraint "${VERSIONS:-constraints.txt}"
}

apt_install() {
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    [ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --no-install-recommends "$@" > /dev/null
}

install_rclone() {  # for the tests of S3, which skip without it
    if ! command -v rclone > /dev/null && command -v micromamba > /dev/null; then
        [ -d "$1" ] || micromamba create --quiet --yes --prefix "$1" --override-channels \
            --channel conda-forge rclone
        export PATH="$PATH:$1/bin"
    fi
}

files_in_ram() {  # if there is a GiB of it: the tests write and sync many small files
    room=$(df -Pk /dev/shm 2> /dev/null | awk 'NR == 2 { print $4 }') || true
    [ "${room:-0}" -lt 1048576 ] || export TMPDIR=${TMPDIR:-/dev/shm}
}

#!/usr/bin/env bash
# Run a command in the project's virtual environment (.venv, or $VENV), which is set up on first use.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
venv="${VENV:-$root/.venv}"

if ! cmp -s "$root/setup.py" "$venv/installed"; then
    echo "Setting up $venv. This takes a few minutes, once." >&2
    # On a terminal, pip shows its progress.
    [ -t 2 ] && quiet=0 || quiet=1
    "${PYTHON:-python3}" -m venv "$venv"
    # The version that most tests and figures were made with. The package itself takes any from 2.11.
    # TORCH_VERSION=newest leaves the choice to pip, as a user's install does.
    if [ "${TORCH_VERSION:-}" != newest ]; then
        PIP_QUIET=$quiet "$venv/bin/pip" install "torch==${TORCH_VERSION:-2.13.0}" >&2
    fi
    PIP_QUIET=$quiet "$venv/bin/pip" install --editable "$root[dev]" >&2
    cp "$root/setup.py" "$venv/installed"
fi
PATH="$venv/bin:$PATH" exec "$@"

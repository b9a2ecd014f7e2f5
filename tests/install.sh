#!/usr/bin/env bash
# Installs a wheel, or with `git` the committed tree by its URL, into a clean environment, and runs the demo there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$root/.venv/bin/python" -m venv env
if [ "${1:-wheel}" = git ]; then
    package="git+file://$root"
else
    env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"
    package=$(echo dist/seqsmith-*.whl)
fi
env/bin/pip install --quiet --constraint "$root/constraints.txt" "$package"

test -f env/lib/python*/site-packages/seqsmith/py.typed
env/bin/seqsmith demo | grep -E '^BLEU (9[0-9]|100)'
env/bin/seqsmith export runs/demo --format hf --out hf 2>&1 | grep 'transformers is not installed'
(env/bin/seqsmith translate runs/demo --engine ctranslate2 < /dev/null 2>&1 || true) | grep -F 'extra [ctranslate2]'

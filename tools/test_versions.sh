#!/usr/bin/env bash
# Runs the test suite on the oldest and the newest supported versions, each in a new environment.
# Needs `uv`, and Python 3.10 and 3.13 where uv finds them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

status=0
for pair in ${VERSIONS:-3.10:2.15 3.13:2.22}; do
  python=${pair%:*} tensorflow=${pair#*:}
  echo "Python $python, TensorFlow $tensorflow"
  uv venv --quiet --python "$python" "$scratch/$python"
  uv pip install --quiet --compile-bytecode --python "$scratch/$python" \
    "tensorflow==$tensorflow.*" -e '.[test]'
  "$scratch/$python/bin/pytest" -q -n 2 "$@" || status=1
done
exit $status

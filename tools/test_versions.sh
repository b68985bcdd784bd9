#!/usr/bin/env bash
# Runs the test suite with the lowest versions that setup.py allows, and with the highest, each in a
# new environment. Needs `uv`, and Python 3.10 and 3.13 where uv finds them. Arguments go to pytest.
# VERSIONS lists other environments, each as PYTHON:lowest-direct or PYTHON:highest.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

status=0
for pair in ${VERSIONS:-3.10:lowest-direct 3.13:highest}; do
  python=${pair%:*} resolution=${pair#*:}
  environment=$scratch/$python-$resolution
  echo "Python $python, $resolution versions"
  uv venv --quiet --python "$python" "$environment"
  uv pip install --quiet --compile-bytecode --python "$environment" --resolution "$resolution" \
    -e '.[test,converters,litert,opencv,remote]'
  "$environment/bin/pytest" -q -n 2 "$@" || status=1
done
exit $status

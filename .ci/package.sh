#!/bin/sh
# Builds the sdist and the wheel, and generates text with the wheel, away from the checkout.
set -eu
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"
rm -rf dist
# The wheel shares the objects of the editable build. The release workflow builds from the sdist.
python -m build --no-isolation --sdist --wheel --config-setting build-dir=build/dev >/dev/null
git ls-files CMakeLists.txt kernels src | while read -r file; do
  tar -tzf dist/*.tar.gz --wildcards "*/$file" >/dev/null
done
empty=$(mktemp -d)
trap 'rm -rf "$empty"' EXIT
python -m venv --without-pip "$empty/venv"
pip --python "$empty/venv/bin/python" install --quiet --no-compile dist/*.whl
cp .ci/try_wheel.py "$empty"
cd "$empty"
venv/bin/python try_wheel.py

#!/usr/bin/env bash
# Installs the committed HEAD in each way that users do, in a new environment outside the checkout, and runs it there.
#
# Usage: tools/checks/install_check.sh [--torch VERSION] [WAY...]
#   WAY       wheel, sdist, git or no-compiler; by default all four
#   --torch   the version of torch to install (2.13.0)
# PYTHON picks the interpreter, and PIP_INDEX_URL or PIP_EXTRA_INDEX_URL a CPU build of torch.
set -euo pipefail

torch=2.13.0 ways=()
while (($#)); do
  case $1 in
    --torch) torch=${2:?--torch needs a version} && shift ;;
    wheel | sdist | git | no-compiler) ways+=("$1") ;;
    *) sed -n '2,7s/^# \{0,1\}//p' "$0" >&2 && exit 2 ;;
  esac
  shift
done
((${#ways[@]})) || ways=(no-compiler wheel sdist git)

checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH SHARDED_BUILD SHARDED_KERNELS SHARDED_TRANSPORT SHARDED_CHECK
git clone --quiet "$checkout" source

"${PYTHON:-python3}" -m venv env
export PATH=$work/env/bin:$PATH PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
pip install "torch==$torch" build
python -m build --outdir dist source >build.log 2>&1 || { cat build.log && exit 1; } # the wheel comes from the sdist
wheel=$(echo "$work"/dist/*.whl) sdist=$(echo "$work"/dist/*.tar.gz)

expect() { # TEXT COMMAND...
  local output
  output=$("${@:2}" 2>&1) && grep -qF "$1" <<<"$output" && return
  printf '%s\nFAILED: "%s" should print "%s"\n' "$output" "${*:2}" "$1" >&2
  exit 1
}

for way in "${ways[@]}"; do
  case $way in
    wheel) target=$wheel ;;
    git) target=git+file://$work/source ;;
    *) target=$sdist ;;
  esac
  kernels="native" compilers=()
  [[ $way != no-compiler ]] || kernels="pure torch" compilers=(CC=no-such-compiler CXX=no-such-compiler)
  pip uninstall --yes torch-sharded 2>/dev/null
  env ${compilers[@]+"${compilers[@]}"} pip install --no-cache-dir "$target"

  expect "$work/env" python -c "import sharded; print(sharded.__file__)"
  expect "CPU kernels:   $kernels" sharded info
  expect "matches torch: True" python source/examples/quickstart.py # the first time, without transformers
  pip install "$(grep -o 'transformers>=.*' source/setup.cfg)" # what the extra `hf` adds
  expect "check passed" sharded generate --max-new-tokens 8 --check
  echo "$way, torch $torch: the quickstart and sharded generate run, with $kernels kernels"
done

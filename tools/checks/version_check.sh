#!/usr/bin/env bash
# Installs the package beside the oldest and the newest releases that setup.cfg allows, and runs it outside the checkout.
#
# Usage: tools/checks/version_check.sh [oldest|newest] [PYTEST_ARGUMENT...]
# By default it does both ends, and runs a part of each area's tests. Name `tests` to run them all.
# PYTHON picks the interpreter. The environments stay in .versions, and take about 6 GB each.
set -euo pipefail
cd "$(dirname "$0")/../.."
checkout=$PWD ends=(oldest newest)
case ${1:-} in
  oldest | newest) ends=("$1") && shift ;;
  -h | --help) sed -n '2,6s/^# \{0,1\}//p' "$0" && exit ;;
esac
(($#)) || set -- --each-area

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE SHARDED_KERNELS SHARDED_TRANSPORT SHARDED_CHECK
uv=$checkout/.versions/uv/bin/uv
[[ -x $uv ]] || { "${PYTHON:-python3}" -m venv .versions/uv && .versions/uv/bin/pip install --quiet uv; }

mkdir "$work/source"
git ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -cf - -T - | tar -xf - -C "$work/source"
"$uv" build --quiet --wheel --python "${PYTHON:-python3}" --out-dir "$work" "$work/source"
wheel=$(echo "$work"/*.whl)
"${PYTHON:-python3}" -m zipfile --extract "$wheel" "$work/source" # some tests read the sources beside the extensions

expect() { # PATTERN COMMAND...
  local output
  output=$("${@:2}" 2>&1) && [[ $output =~ $1 ]] && return
  printf '%s\nFAILED: "%s" should print "%s"\n' "$output" "${*:2}" "$1" >&2
  return 1
}

check() {
  local end=$1 environment=$checkout/.versions/$1 wanted=(--upgrade)
  [[ $end == newest ]] || mapfile -t wanted < <(sed -nE 's/^ +([a-z]+)>=([0-9.]+),<.*/\1==\2/p' "$checkout/setup.cfg")
  [[ -d $environment ]] || "$uv" venv --quiet --seed --python "${PYTHON:-python3}" "$environment" || return
  "$uv" pip install --quiet --python "$environment" --reinstall-package torch-sharded "${wanted[@]}" \
    "$wheel[hf,diffusers,lora,int8,quantised,train,dev]" || return
  local PATH=$environment/bin:$PATH
  cd "$work"
  sharded info | tee "$work/info"
  expect "CPU kernels: +native" cat "$work/info" &&
    expect " shm .*matches torch: True" env CUDA_VISIBLE_DEVICES= python source/examples/quickstart.py &&
    expect "transport: (shared memory|NCCL).*check passed" sharded generate --max-new-tokens 8 --check &&
    cd source && python -m pytest -q -rfE -p no:cacheprovider "${@:2}"
}

status=0
for end in "${ends[@]}"; do
  echo "== the $end releases"
  start=$SECONDS verdict=passed
  (check "$end" "$@") || verdict=FAILED status=1
  echo "== the $end releases: $verdict ($((SECONDS - start)) s)"
done
exit $status

#!/usr/bin/env bash
# Builds, tests and times the CUDA path. It needs a GPU, torch, nvcc, setuptools and pytest, and no network.
# This has not run on a GPU. Usage: [PYTHON=.venv/bin/python] tools/gpu_check.sh
set -uo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
unset SHARDED_KERNELS
readonly deadline=${GPU_CHECK_SECONDS:-465}
summary=() status=0

# step NAME SECONDS COMMAND...: a step gets no more than its own limit, or what is left of the whole check's.
step() {
  local name=$1 limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) start=$SECONDS code=124 verdict
  echo "== $name"
  if ((limit > 0)); then
    timeout --kill-after=5 "$limit" "${@:3}" </dev/null
    code=$?
  fi
  case $code in
    0) verdict=passed ;;
    124 | 137) verdict="RAN OUT OF TIME" status=1 ;;
    *) verdict=FAILED status=1 ;;
  esac
  summary+=("$name: $verdict ($((SECONDS - start)) s)")
  return "$code"
}

finish() {
  printf '%s\n' "== summary" "${summary[@]}"
  exit "$status"
}

pytest=("$python" -m pytest -q -rfEs -k real -W "ignore::pytest.PytestConfigWarning")

step "torch sees a GPU" 60 "$python" -c "import torch; print(torch.__version__, torch.cuda.get_device_name())" || finish
step "build" 150 env SHARDED_BUILD=cuda "$python" setup.py --quiet build_ext --inplace --parallel 2 || finish
step "the extension loads" 60 "$python" -c "import sharded.kernels._cuda, sharded.cli; sharded.cli.main(['info'])" || finish
step "kernel tests" 120 "${pytest[@]}" tests/gpu/test_kernels.py tests/gpu/test_device.py
if command -v compute-sanitizer >/dev/null; then
  for tool in memcheck racecheck; do
    # Without the caching allocator, each tensor is an allocation whose ends memcheck knows.
    step "compute-sanitizer $tool" 60 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" \
      --error-exitcode 1 --report-api-errors no --kernel-name kns=sharded "$python" -m tests.gpu.sanitized
  done
else
  summary+=("compute-sanitizer: skipped, as it is not installed")
fi
step "multi-rank tests" 170 "${pytest[@]}" --capture=no tests/gpu/test_ranks.py
step "bandwidth" "$deadline" "$python" tools/gpu_bench.py
finish

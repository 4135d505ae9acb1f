#!/usr/bin/env bash
# Builds, tests and times the CUDA path on one GPU or more, with no network. docs/gpu.md says what it needs.
# Usage: [PYTHON=.venv/bin/python] tools/gpu_check.sh [--rehearse] [PART...]
# Without a part it runs them all. Each part runs alone too. `smoke` is stopped after 4 minutes, and any other before 8.
# --rehearse runs `smoke` on the CPU, and builds nothing.
set -uo pipefail
cd "$(dirname "$0")/.."

readonly all_parts=(smoke kernels commands hosts autocast ranks1 ranks2 ranks3 bandwidth llama)
readonly python=${PYTHON:-python3} part_seconds=${GPU_CHECK_SECONDS:-465} smoke_seconds=${GPU_CHECK_SECONDS:-240}
readonly fetched_cuda=$PWD/.venv/nvcc/nvidia/cu13 # by make, on a host without nvcc
[[ -x $fetched_cuda/bin/nvcc ]] && export CUDA_HOME=$fetched_cuda
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin HF_HUB_OFFLINE=1
unset SHARDED_KERNELS
summary=() status=0 deadline=$part_seconds

# step NAME COMMAND...: a step gets what is left of its part's time. Interrupted, pytest still reports its failures.
step() {
  local name=$1 start=$SECONDS code=124 verdict
  echo "== $name"
  if ((deadline > SECONDS)); then
    timeout --signal=INT --kill-after=10 $((deadline - SECONDS)) "${@:2}" </dev/null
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

tests() {
  step "$1" "$python" -m pytest -q -rfEs --tb=short -W "ignore::pytest.PytestConfigWarning" "${@:2}"
}

smoke() {
  deadline=$((SECONDS + smoke_seconds))
  step "each main job, once" "$python" -m tests.gpu.smoke "$@"
}

kernels() {
  tests "kernel tests" -k real tests/gpu/test_{kernels,device,ranks}.py
  tests "packed products" tests/kernels/test_packed_gpu.py
  if ! command -v compute-sanitizer >/dev/null; then
    summary+=("compute-sanitizer: skipped, as it is not installed")
    return
  fi
  for tool in memcheck racecheck; do
    # Without the caching allocator, each tensor is an allocation whose ends memcheck knows.
    step "compute-sanitizer $tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" \
      --error-exitcode 1 --report-api-errors no --kernel-name kns=sharded "$python" -m tests.gpu.sanitized
  done
}

commands() { tests "sharded generate and sharded info" -k "generate or info" tests/gpu/test_hosts.py; }

hosts() { tests "pools and torchrun" -k "not generate and not info" tests/gpu/test_hosts.py; }

autocast() { tests "every rule under autocast" -k "real and bfloat16" tests/dispatch/test_autocast.py; }

# Ranks that share a GPU have got through about 20 tests a minute, and one rank through 50. The lists fit those rates.
on_ranks() { tests "$2 on $1 rank(s)" --device cuda --world "$1" "${@:3}"; }

ranks1() {
  on_ranks 1 "ops and models" tests/{dispatch,fx,models,nn,ops,tensor} tests/gpu/test_models.py \
    --ignore=tests/ops/test_chains.py
}

ranks2() {
  on_ranks 2 "models" tests/gpu/test_models.py tests/models/test_{adapters,experts,generate,parallelize,quantizing}.py \
    tests/models/test_{stream,training}.py tests/nn/test_layers.py
}

ranks3() {
  on_ranks 3 "ops and collectives" tests/comm/test_collectives.py tests/dispatch/test_autocast.py \
    tests/ops/test_{attention,matmul,norm,reduction,softmax}.py
}

bandwidth() { step "the kernels' bandwidth" "$python" -m tools.benchmarks.gpu_bench; }

llama() { step "one rank of Llama-3-8B" "$python" -m tools.benchmarks.gpu_model_bench; }

if [[ ${1:-} == --rehearse ]]; then
  if [[ ${*:2} != "" && ${*:2} != smoke ]]; then
    echo "only the part 'smoke' can be rehearsed" >&2
    exit 2
  fi
  smoke --rehearse
  finish
fi

(($#)) || set -- "${all_parts[@]}"
for part in "$@"; do
  if [[ ! $part =~ ^[a-z0-9]+$ || " ${all_parts[*]} " != *" $part "* ]]; then
    echo "there is no part '$part'; the parts are: ${all_parts[*]}" >&2
    exit 2
  fi
done

step "a GPU is usable" "$python" -c "
import sys, torch
from sharded.launch.joining import why_too_few_gpus, why_unusable
sys.exit(why_too_few_gpus(1) or why_unusable(0) or print(torch.__version__, torch.cuda.get_device_name()))" || finish
# egg_info lets torch find our torch.compile back end without an install.
step "build" env SHARDED_BUILD=cpu,cuda "$python" setup.py --quiet egg_info build_ext --inplace --parallel 2 || finish
step "the extensions load" "$python" -c "
import sharded.kernels._cpu, sharded.kernels._cuda, sharded.cli
sharded.cli.main(['info'])" || finish
for part in "$@"; do
  deadline=$((SECONDS + part_seconds))
  "$part"
done
finish

"""Prints the norm kernel's GB/s in bf16 beside a device copy, `F.rms_norm` and `torch.compile`.

Usage: python -m tools.benchmarks.gpu_bench [--sizes ROWSxHIDDEN ...] [--no-compile] [--device cpu]
Bytes are those that must move: each input read once and each output written once. "eager" includes the cost of each
Python call, and "graph" replays the same calls from a CUDA graph. Calls cycle through up to 64 inputs, so that large
sizes miss the L2 cache.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import sharded
from sharded.kernels import cuda_check, native

SIZES = [
    "8192x8192",
    "1x4096",
    "64x4096",
    "2048x4096",
    "65536x128",
    "8192x576",
    "4096x4097",
    "1024x32768",
    "256x131072",
]
EPS, ROUNDS, CALLS, CYCLED_BYTES = 1e-5, 7, 64, 256 << 20
COLUMNS = ["copy", "sharded", "F.rms_norm", "torch.compile"]


def copy(x: Tensor, residual: Tensor | None, weight: Tensor) -> object:
    return x.clone(), None if residual is None else residual.clone()


def fused(x: Tensor, residual: Tensor | None, weight: Tensor) -> object:
    return sharded.add_rms_norm(x, residual, weight, EPS)


def unfused(x: Tensor, residual: Tensor | None, weight: Tensor) -> object:
    total = x if residual is None else x + residual
    return F.rms_norm(total, weight.shape, weight, EPS), total


def call_in_turn(contender: Callable[..., object], inputs: list[tuple]) -> None:
    for call in range(CALLS):
        contender(*inputs[call % len(inputs)])


def captured(work: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def seconds_a_call(works: dict[str, Callable[[], None]], device: torch.device, calls: int) -> dict[str, float]:
    """Medians. Contenders take turns, so that a drift in clock speed reaches all of them."""
    wait, samples = torch.get_device_module(device).synchronize, {name: [] for name in works}
    for _ in range(ROUNDS):
        for name, work in works.items():
            wait()
            start = time.perf_counter()
            work()
            wait()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each) for name, each in samples.items()}


def print_row(*cells: str) -> None:
    print("".join(f"{cell:>14}" for cell in cells), flush=True)


def measure(size: str, add: bool, device: torch.device, compiles: bool) -> None:
    rows, hidden = map(int, size.split("x"))
    moved = rows * hidden * 2 * (4 if add else 2)
    new = partial(torch.randn, dtype=torch.bfloat16, device=device)
    weight, copies = new(hidden), min(CALLS, CYCLED_BYTES // moved + 2)
    inputs = [(new(rows, hidden), new(rows, hidden) if add else None, weight) for _ in range(copies)]
    contenders = dict(zip(COLUMNS, [copy, fused, unfused], strict=False))
    torch.testing.assert_close(fused(*inputs[0]), unfused(*inputs[0]))
    if compiles:
        torch.compiler.reset()
        compiled = torch.compile(unfused, dynamic=False)
        try:
            compiled(*inputs[0])
            contenders["torch.compile"] = compiled
        except Exception as error:  # it needs Triton and a C compiler
            print(f"torch.compile failed: {str(error).strip().splitlines()[0]}")

    modes = {"eager": {name: partial(call_in_turn, each, inputs) for name, each in contenders.items()}}
    if device.type == "cuda":
        modes["graph"] = {name: captured(work) for name, work in modes["eager"].items()}
    for mode, works in modes.items():
        seconds = seconds_a_call(works, device, CALLS)
        rates = [f"{moved / seconds[name] / 1e9:,.1f}" if name in seconds else "-" for name in COLUMNS]
        shares = [f"{seconds[name] / seconds['sharded']:.0%}" if name in seconds else "-" for name in COLUMNS[::3]]
        print_row(size, "add + norm" if add else "norm", mode, *rates, *shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", default=SIZES, metavar="ROWSxHIDDEN")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script out")
    args = parser.parse_args()
    device = torch.device(args.device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("torch sees no GPU")
        device = torch.device("cuda", torch.cuda.current_device())
        if native.cuda is None or not cuda_check.is_trusted(device, torch.bfloat16):
            raise SystemExit("the CUDA kernels are not in use; `sharded info` says why")
    print(f"GB/s on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}, torch {torch.__version__}")
    print_row("size", "op", "mode", *COLUMNS, "of copy", "of compile")
    with torch.no_grad():
        for size in args.sizes:
            for add in False, True:
                measure(size, add, device, not args.no_compile)
    print("Targets on an H100: at least 90% of copy at 8192x8192, and 100% of compile at every size.")


if __name__ == "__main__":
    main()

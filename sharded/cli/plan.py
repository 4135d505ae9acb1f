"""Shows how a tensor would move between two layouts on a mesh."""

import argparse
import re

import torch

from sharded.layout import Layout
from sharded.specs.mesh import Mesh
from sharded.specs.mesh_spec import MeshShardingSpec
from sharded.tensor.plans import plan_reshard

MAX_DRAWN = 8  # rows and columns of ranks


def _sizes(text: str) -> list[int]:
    words = re.split(r"\s*[,x×*]\s*|\s+", text.strip().strip("[](), ").lower())  # noqa: RUF001
    if not all(word.isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes, such as 64,32 or 4x4")
    return list(map(int, words))


def _numbers(text: str) -> float | list[float]:
    try:
        values = [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or one for each mesh axis") from None
    return values if len(values) > 1 else values[0]


def _dtype(text: str) -> torch.dtype:
    dtype = getattr(torch, text.strip().lower().removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise argparse.ArgumentTypeError(f"{text!r} is not a torch dtype, such as float32 or bfloat16")
    return dtype


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", type=_sizes, required=True, help="of the tensor, such as 64,32,16")
    parser.add_argument("--mesh", type=_sizes, required=True, help="such as 4x4")
    parser.add_argument("--from", dest="source", metavar="LAYOUT", required=True, help="such as R,S01,R")
    parser.add_argument("--to", dest="target", metavar="LAYOUT", required=True, help="such as S01,R,R")
    parser.add_argument("--pending", type=_sizes, default=(), metavar="AXES", help="where the source still owes a sum")
    parser.add_argument("--no-direct", action="store_true", help="use single-axis collectives only")
    parser.add_argument("--latency", type=_numbers, help="seconds: one number, or one for each mesh axis")
    parser.add_argument("--bandwidth", type=_numbers, help="bytes a second: one number, or one for each mesh axis")
    parser.add_argument("--dtype", type=_dtype, default=torch.float32)


def _cell_text(layout: Layout, rank: int) -> str:
    """A rank's number and the part that it holds, such as "3 [0:16, :]"."""
    number = str(rank).rjust(len(str(layout.grid.size - 1)))
    if not layout.holds_elements(rank):
        return f"{number} -"
    slices = []
    for (start, stop), split in zip(layout.box(rank), layout.splits, strict=True):
        slices.append(f"{start}:{stop}" if split else ":")
    return f"{number} [{', '.join(slices)}]"


def _drawing(layout: Layout) -> str:
    """Draws the mesh with its last axis across, and in each rank's place the part that it holds."""
    grid = layout.grid
    rows = []
    for ranks in grid.lines(grid.axes[-1:])[:MAX_DRAWN]:
        rows.append([_cell_text(layout, rank) for rank in ranks[:MAX_DRAWN]])
    columns = len(rows[0])
    width = max(len(cell) for row in rows for cell in row)
    border = "+" + "+".join(["-" * (width + 2)] * columns) + "+"
    lines = [border]
    for row in rows:
        lines.append("| " + " | ".join(cell.ljust(width) for cell in row) + " |")
        lines.append(border)
    hidden = grid.size - len(rows) * columns
    if hidden:
        lines.append(f"and {hidden} more ranks")
    return "\n".join(lines)


def run(args: argparse.Namespace) -> int:
    mesh = Mesh(args.mesh)
    source = MeshShardingSpec(mesh, args.source, pending=args.pending)
    target = MeshShardingSpec(mesh, args.target)
    plan = plan_reshard(
        args.shape,
        source,
        target,
        direct=not args.no_direct,
        latency=args.latency,
        bandwidth=args.bandwidth,
        dtype=args.dtype,
    )
    print(plan)
    for when, layout in ("Before", plan._source), ("After", plan._target):
        print(f"\n{when}, {layout.notation()}:\n{_drawing(layout)}")
    return 0

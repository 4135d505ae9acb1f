"""Shows how a tensor would move between two layouts on a mesh."""

import argparse
import math
import re
import reprlib

import torch

from sharded.cli.options import DTYPES
from sharded.layout import Layout
from sharded.layout.planner import MAX_MOVES, MAX_WORK
from sharded.specs.mesh import MAX_AXES, Mesh
from sharded.specs.mesh_spec import MeshShardingSpec
from sharded.tensor.plans import MAX_DIMS, MAX_ELEMENTS, find_plan

MAX_RANKS = 2**18  # planning takes time and memory in proportion to them
MAX_LAYOUT_CHARACTERS = 500
MAX_DRAWN = 8  # rows and columns of ranks


def _items(text: str, separators: str) -> list[str]:
    """Splits a list as it is typed or pasted, such as 4x4, (4, 4) or torch.Size([4, 4])."""
    bare = text.strip().lower().removeprefix("torch.size").strip("[](), ")
    return re.split(rf"\s*[{separators}]\s*|\s+", bare)


def _sizes(text: str) -> list[int]:
    words = _items(text, ",;x×*")  # noqa: RUF001
    if not all(word.isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"{reprlib.repr(text)} is not a list of sizes, such as 64,32 or 4x4")
    if re.search(r"\d,0\d\d\b", text):
        raise argparse.ArgumentTypeError(f"commas separate the sizes in {reprlib.repr(text)}: write 1024, not 1,024")
    if max(map(len, words)) > len(str(MAX_ELEMENTS)):
        raise argparse.ArgumentTypeError(f"{reprlib.repr(text)} is too large: the limit of a size is 2**63 - 1")
    return list(map(int, words))


def _numbers(text: str) -> float | list[float]:
    try:
        values = [float(word) for word in _items(text, ",;")]
    except ValueError:
        message = f"{reprlib.repr(text)} is not a number without a unit, such as 5e-6, or one for each mesh axis"
        raise argparse.ArgumentTypeError(message) from None
    return values if len(values) > 1 else values[0]


def _layout(text: str) -> str:
    if len(text) > MAX_LAYOUT_CHARACTERS:
        raise argparse.ArgumentTypeError(
            f"{reprlib.repr(text)} is too long: the limit is {MAX_DIMS} dims, in {MAX_LAYOUT_CHARACTERS} characters"
        )
    return text


def _dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    dtype = getattr(torch, DTYPES.get(name, name), None)
    if not isinstance(dtype, torch.dtype):
        raise argparse.ArgumentTypeError(f"{text!r} is not a torch dtype, such as float32 or bfloat16")
    return dtype


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", type=_sizes, required=True, help="of the tensor, such as 64,32,16")
    parser.add_argument("--mesh", type=_sizes, required=True, help="such as 4x4")
    parser.add_argument("--from", dest="source", type=_layout, metavar="LAYOUT", required=True, help="such as R,S01,R")
    parser.add_argument("--to", dest="target", type=_layout, metavar="LAYOUT", required=True, help="such as S01,R,R")
    parser.add_argument("--pending", type=_sizes, default=(), metavar="AXES", help="where the source still owes a sum")
    parser.add_argument("--no-direct", action="store_true", help="use single-axis collectives only")
    parser.add_argument("--latency", type=_numbers, help="seconds: one number, or one for each mesh axis")
    parser.add_argument("--bandwidth", type=_numbers, help="bytes a second: one number, or one for each mesh axis")
    parser.add_argument("--dtype", type=_dtype, default=torch.float32, help="from which bytes are counted (float32)")
    parser.epilog = (
        f"Limits: {MAX_RANKS:,} ranks on {MAX_AXES} axes, and 2**63 - 1 elements in {MAX_DIMS} dims. A plan with "
        "single-axis steps, axes of unequal cost or a pending sum needs a search, which may price "
        f"{MAX_MOVES:,} moves, and {MAX_WORK:,} moves times ranks. On a tensor of 3 dims, that is enough for "
        "2 axes with 131,072 ranks, 3 with 8,192, or 4 with 1,024. "
        "Exits with 2 for input that is unusable or exceeds a limit."
    )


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
    if math.prod(args.mesh) > MAX_RANKS:
        raise ValueError(f"the mesh is too large to plan for: the limit is {MAX_RANKS:,} ranks")
    mesh = Mesh(args.mesh)
    source = MeshShardingSpec(mesh, args.source, pending=args.pending)
    target = MeshShardingSpec(mesh, args.target)
    plan = find_plan(
        args.shape,
        source,
        target,
        direct=not args.no_direct,
        latency=args.latency,
        bandwidth=args.bandwidth,
        dtype=args.dtype,
        is_limited=True,
    )
    print(plan)
    for when, layout in ("Before", plan._source), ("After", plan._target):
        print(f"\n{when}, {layout.notation()}:\n{_drawing(layout)}")
    return 0

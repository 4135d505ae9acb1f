"""Makes dumps as SGLang does, and runs `sharded compare` on them."""

import io
import itertools
import json
import shutil
import tempfile
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch
import torch.distributed as dist

from sharded.cli import main
from sharded.debug import dump, reading
from sharded.debug.closeness import Tolerance
from sharded.debug.pieces import Whole

SEED = torch.Generator(device="cpu")


def values(*shape):
    """Whole numbers, so that sums are exact."""
    return torch.randint(-99, 99, shape, generator=SEED.manual_seed(sum(shape)), device="cpu").float()


def cut(whole, cuts, sizes):
    """Each rank's place and piece, scrambled. `cuts` has (axis, dim, kind), major first. Other axes are replicas."""
    ranks = []
    for place in itertools.product(*map(range, sizes.values())):
        place, piece = dict(zip(sizes, place, strict=True)), whole
        for axis, dim, kind in cuts:
            rank, size = place[axis], sizes[axis]
            if kind == "partial":
                piece = piece - sum(range(size)) if rank == 0 else torch.full_like(piece, rank)
            elif kind == "zigzag":
                chunks = piece.tensor_split(2 * size, dim)
                piece = torch.cat([chunks[rank], chunks[2 * size - 1 - rank]], dim)
            else:
                piece = piece.tensor_split(size, dim)[rank]
        ranks.append((place, piece.clone()))
    return [ranks[index] for index in torch.randperm(len(ranks), generator=SEED.manual_seed(1))]


# The text, the shape, the cuts and the axes' sizes.
LAYOUTS = [
    ("s(cp) h(tp)", (6, 8), [("cp", 0, ""), ("tp", 1, "")], {"cp": 2, "tp": 4}),
    ("b e(ep) s(cp) h(tp)", (2, 3, 5, 7), [("ep", 1, ""), ("cp", 2, ""), ("tp", 3, "")], {"tp": 3, "ep": 2, "cp": 2}),
    ("b h[tp]", (2, 2), [("tp", 1, "")], {"tp": 4}),
    ("s[cp] h[tp:partial]", (5, 3), [("cp", 0, ""), ("tp", 1, "partial")], {"cp": 2, "tp": 3}),
    ("s[cp:partial] h(tp,partial)", (2, 3), [("cp", 0, "partial"), ("tp", 1, "partial")], {"cp": 2, "tp": 3}),
    ("b s[cp:zigzag]", (2, 12), [("cp", 1, "zigzag")], {"cp": 3}),
    ("b s(cp,zigzag)", (2, 14), [("cp", 1, "zigzag")], {"cp": 3}),
    ("t[cp,sp] h", (13, 2), [("cp", 0, ""), ("sp", 0, "")], {"sp": 3, "cp": 2}),
    ("t[cp:zigzag,sp]", (20,), [("cp", 0, "zigzag"), ("sp", 0, "")], {"sp": 3, "cp": 2}),
    ("t[dp,cp:zigzag]", (17,), [("dp", 0, ""), ("cp", 0, "zigzag")], {"dp": 2, "cp": 2}),
    ("s[cp] h # tp:replicated dp:replicated", (5, 3), [("cp", 0, "")], {"tp": 2, "cp": 2, "dp": 2}),
    ("# tp:replicated", (), [], {"tp": 2}),
    ("b h[tp]", (2, 3), [], {}),
]


def save(folder, name, value, dims=None, info=None, *, step=0, rank=0, index=1, key="sglang_parallel_info"):
    folder.mkdir(exist_ok=True)
    path = folder / f"step={step}___rank={rank}___dump_index={index}___name={name}.pt"
    torch.save({"value": value, "meta": {"dims": dims, key: info or {}}}, path)
    return path


def info_of(place, sizes):
    return {f"{axis}_rank": rank for axis, rank in place.items()} | {f"{a}_size": size for a, size in sizes.items()}


def compare(*arguments):
    with redirect_stdout(io.StringIO()) as output:
        return main(["compare", *map(str, arguments)]), output.getvalue()


def report(*arguments):
    """The exit status, the first divergence and the tensors by name."""
    status, text = compare(*arguments, "--json")
    parsed = json.loads(text, parse_constant=lambda constant: 1 / 0)
    return status, parsed["first_divergence"], {tensor["name"]: tensor for tensor in parsed["tensors"]}


def pairs(runs, **tensors):
    for name, pair in tensors.items():
        for folder, tensor in zip(runs, pair, strict=True):
            if tensor is not None:
                dump(folder, name, tensor)


def statuses(*arguments):
    return {name: tensor["status"] for name, tensor in report(*arguments)[2].items()}


def assembled(folder):
    run = reading.Dump(Path(folder))
    wholes = {key.name: Whole(reading.load(files).pieces, Tolerance(0, 0)) for key, files in run.tensors(run).items()}
    assert not any(whole.conflict for whole in wholes.values())
    return {name: whole.value for name, whole in wholes.items()}


@contextmanager
def shared_folder():
    """A temporary folder that all ranks know."""
    names = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(names)
    yield Path(names[0])
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(names[0])

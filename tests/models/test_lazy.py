import copy
import random

import pytest
import safetensors.torch
import torch

from sharded.models.files import lazy as lazy_module
from sharded.models.files.lazy import LazyTensor, lazy
from sharded.models.files.weight_files import read_file, write_file


def counted(values, counts):
    def read(box):
        counts.append(values[box].numel())
        return values[box]

    return lazy(values.shape, values.dtype, read)


def random_op(rng, shape):
    dim, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    start, step = rng.randrange(shape[dim]), rng.randint(1, 3)
    factor = rng.choice([each for each in range(1, 7) if shape.numel() % each == 0])
    return rng.choice(
        [
            lambda x: x.transpose(dim, other),
            lambda x: x.reshape(factor, -1),
            lambda x: x.reshape(-1, 1, factor),
            lambda x: x[(slice(None),) * dim + (slice(start, None, step),)],
            lambda x: x.chunk(2, dim)[-1],
            lambda x: x.unbind(dim)[start].unsqueeze(0),
            lambda x: x.contiguous(),
            lambda x: torch.cat([x, x.narrow(dim, start, 1) + 1], dim - len(shape)),
            lambda x: torch.stack([x, -x], other),
            lambda x: x * x.narrow(dim, start, 1).sign(),
            lambda x: x.to(torch.bfloat16) * torch.tensor(2.0),
            lambda x: x.expand(2, *shape),
            lambda x: x.flip(dim),
        ]
    )


def test_any_box_after_a_random_chain_of_ops(monkeypatch):
    monkeypatch.setattr(lazy_module, "_PIECE_ELEMENTS", 50)
    for seed in range(150):
        rng, expected = random.Random(seed), torch.arange(120.0).view(4, 5, 6)
        found = counted(expected, counts := [])
        for _ in range(5):
            op = random_op(rng, expected.shape)
            found, expected = op(found), op(expected)
        assert type(found) is LazyTensor and not counts
        box = tuple(slice(start := rng.randrange(size), rng.randint(start + 1, size)) for size in expected.shape)
        part = found.read_into(torch.empty_like(expected[box]), [span.start for span in box])
        torch.testing.assert_close((part, found.read()), (expected[box], expected), rtol=0, atol=0)


def test_a_box_of_stacked_and_scaled_weights_reads_only_its_blocks():
    def convert(experts):
        scaled = [(each.reshape(4, 2, 3, 2) * torch.arange(12.0).view(4, 1, 3, 1)).reshape(8, 6) for each in experts]
        return torch.stack(scaled).transpose(1, 2).contiguous()

    experts, counts = torch.randn(5, 8, 6), []
    found = convert([counted(each, counts) for each in experts]).read_into(torch.empty(2, 6, 3), [3, 0, 1])
    assert torch.equal(found, convert(experts)[3:, :, 1:4]) and counts == [4 * 6] * 2


def test_writes_land_in_the_base_and_not_in_earlier_results():
    def edit(weight):
        weight = torch.nn.Parameter(weight)
        doubled, copied, row = weight.detach() * 2, copy.deepcopy(weight), weight.data[1]
        weight.data.t()[0].zero_()
        later = weight.detach() + 1
        row += 5
        copied.data = torch.nn.functional.pad(copied.data, (0, 1))
        return [each.detach() for each in (weight, doubled, copied, row, later)]

    values = torch.randn(3, 4)
    for found, expected in zip(edit(counted(values, [])), edit(values.clone()), strict=True):
        assert torch.equal(found, expected)
    with pytest.raises(NotImplementedError):
        counted(values, []).t_()


def test_files_are_those_of_safetensors(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_module, "_PIECE_ELEMENTS", 7)
    values = torch.randn(5, 9)
    tensors = {str(dtype): values.to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.int64)}
    tensors |= {"scalar": torch.tensor(3.0), "empty": torch.ones(0, 2), "float": values}
    safetensors.torch.save_file(tensors, tmp_path / "theirs", {"format": "pt"})
    write_file(read_file(tmp_path / "theirs"), tmp_path / "ours", {"format": "pt"})
    safetensors.torch.save_file(read_file(tmp_path / "ours"), tmp_path / "again", {"format": "pt"})
    assert (tmp_path / "again").read_bytes() == (tmp_path / "theirs").read_bytes()
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "ours"), tensors, rtol=0, atol=0)

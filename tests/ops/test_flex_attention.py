"""The oracle is torch's flex attention on the whole tensors."""

from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention as torchs
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from sharded import Mesh, MeshShardingSpec, ShardedTensor, trace
from sharded.errors import DifferentInputs
from sharded.kernels.flex_attention import Flex, attend_in_box
from tests.oracle import (
    assert_gradient_matches,
    assert_gradients_as_in_torch,
    assert_matches,
    assert_same_layout,
    communicates,
    leaf,
    pending,
    rank,
    shard,
    specs,
    without_fallback,
)
from tests.ranks import exhaustive_except, on_cpus, on_ranks, slow_except

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
BATCH, HEAD, TOKEN = 0, 1, 2
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def operands(batch=2, heads=4, kv_heads=2, queries=11, keys=13):
    query = torch.randn(batch, queries, heads, 8).transpose(1, 2)
    return query, torch.randn(batch, kv_heads, keys, 8), torch.randn(batch, kv_heads, keys, 4)


def score_mod(score, b, h, q, kv):
    return score * (1 + b) + torch.sin(h + 0.7 * q - 0.3 * kv)


def mask_mod(b, h, q, kv):
    return (q - 1 >= kv - h) & (q - kv < 6 + b)  # the first query of the first head sees nothing


def mask_for(query, key, mod=mask_mod, size=4):
    return create_block_mask(mod, *query.shape[:3], key.shape[2], device=query.device, BLOCK_SIZE=size)


def attend(query, key, value, mask, mod=score_mod, **options):
    return flex_attention(query, key, value, mod, mask, enable_gqa=True, **options)


def with_log_sum(query, key, value, mask):
    out, aux = attend(query, key, value, mask, return_aux=AuxRequest(lse=True))
    return out, aux.lse


def without_dynamo():
    """Torch's eager function traces each new kind of call, which is slow. This is its switch for debugging."""
    return mock.patch.object(torchs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def with_backward_on_cpus():
    """Torch has a backward formula that works there, and refuses only because its compiler has none."""
    return mock.patch.object(torchs, "_validate_device", lambda *operands: None)


def splits_of(query, key, value):
    for dim in BATCH, HEAD, TOKEN:
        for of_query, of_keys in zip(specs(query.shape, dim), specs(key.shape, dim), strict=True):
            yield shard(query, of_query), shard(key, of_keys), shard(value, of_keys)
            yield shard(query, of_query), key, value
            yield query, shard(key, of_keys), shard(value, of_keys)
    yield shard(query, HEAD), shard(key, TOKEN), shard(value, 3)


SIZES = [{}, {"kv_heads": 4}, {"kv_heads": 1}, {"heads": 6, "kv_heads": 3}, {"queries": 2, "keys": 37}]


@on_ranks(2, 3, 4, sizes=slow_except(SIZES, {}))
def test_the_mods_get_the_indices_of_the_whole_under_any_split(sizes):
    plain = operands(**sizes)
    mask = mask_for(*plain[:2])
    with without_dynamo(), without_fallback():
        (expected, log_sum), unmasked = with_log_sum(*plain, mask), attend(*plain, None)
        for split in splits_of(*plain):
            assert_matches(attend(*split, None), unmasked, **CLOSE)
            for pair in zip(with_log_sum(*split, mask), (expected, log_sum), strict=True):
                assert_matches(*pair, **CLOSE)
        by_token = shard(plain[0].transpose(1, 2), 1).transpose(1, 2)
        assert attend(by_token, *plain[1:], mask).stride() == expected.stride()


@on_cpus(3)
def test_it_communicates_as_other_attention_does():
    plain = operands(heads=6, kv_heads=3)
    decoding = operands(queries=1, keys=90)
    with without_dynamo():
        for dim in BATCH, HEAD:
            split = [shard(each, dim) for each in plain]
            with communicates():
                found = attend(*split, mask_for(*plain[:2]))
            assert_same_layout(found[..., :4], split[0][..., :4])
        split = [shard(each, TOKEN) for each in plain]
        with communicates(*["all_to_all"] * 4):
            attend(*split, None)
        split = [decoding[0], *(shard(each, TOKEN) for each in decoding[1:])]
        with communicates("all_gather"):
            with_log_sum(*split, None)


@pytest.mark.slow
@on_ranks(4)
def test_a_mesh_a_pending_sum_a_shared_batch_of_keys_and_autocast():
    plain, mesh = operands(), Mesh([2, 2])
    mask = mask_for(*plain[:2])
    with without_dynamo(), without_fallback():
        for layout in "S0,S1,R,R", "R,S0,S1,R", "S1,R,S0,R", "R,R,S01,R", "R,R,S0,R":
            split = [shard(each, MeshShardingSpec(mesh, layout)) for each in plain]
            for pair in zip(with_log_sum(*split, mask), with_log_sum(*plain, mask), strict=True):
                assert_matches(*pair, **CLOSE)
        query, whole_query = pending(*plain[0].shape)
        assert_matches(attend(query, *plain[1:], mask), attend(whole_query, *plain[1:], mask), **CLOSE)
        shared = [each[:1] for each in plain[1:]]
        assert_matches(attend(shard(plain[0], BATCH), *shared, mask), attend(plain[0], *shared, mask), **CLOSE)
        with torch.autocast(plain[0].device.type, torch.bfloat16):
            assert_matches(attend(shard(plain[0], BATCH), *plain[1:], mask), attend(*plain, mask))


@on_ranks(2, 3, sizes=slow_except([SIZES[0], *SIZES[3:]], {}))
def test_gradients(sizes):
    plain = operands(**sizes)
    mask = mask_for(*plain[:2])

    def both(*split):
        out, log_sum = with_log_sum(*split, mask)
        return out + log_sum.clamp(min=-9)[..., None]

    with without_dynamo(), with_backward_on_cpus(), without_fallback():
        for dim in BATCH, HEAD, TOKEN:
            spec = list(specs(plain[1].shape, dim))[2]
            assert_gradients_as_in_torch(both, [shard(plain[0], dim), *plain[1:]], **CLOSE)
            assert_gradients_as_in_torch(both, [plain[0], *(shard(each, spec) for each in plain[1:])], **CLOSE)


def as_kernels_see(block_mask, lengths):
    """For each score: 0 if its block is skipped, 1 if it is masked, 2 if it is full. Then the same, for backward."""
    grids = []
    for at in 2, 6:
        lists = block_mask[at : at + 2], block_mask[at + 2 : at + 4]
        grid = sum(worth * BlockMask.from_kv_blocks(*each).to_dense() for worth, each in enumerate(lists, 1))
        grid = (grid if at == 2 else grid.mT).repeat_interleave(4, -2).repeat_interleave(4, -1)
        grids.append(grid[..., : lengths[0], : lengths[1]])
    return torch.stack(grids)


@pytest.mark.parametrize("box", [[(0, 2), (1, 3), (0, 19), (0, 23)], [(1, 2), (0, 4), (6, 17), (9, 22)]])
def test_a_ranks_blocks_are_those_of_the_whole_mask(box):
    """Only compiled kernels read the blocks."""
    query, key, value = operands(kv_heads=4, queries=19, keys=23)
    mask = mask_for(query, key, lambda b, h, q, kv: q + 3 * b >= kv - 4 * h).as_tuple()
    batches, heads, queries, keys = (slice(*each) for each in box)
    own = query[batches, heads, queries], key[batches, heads, keys], value[batches, heads, keys]
    with mock.patch("sharded.compat.flex_attention", return_value=()) as op:
        attend_in_box(*own, Flex(score_mod, mask, 1.0, {}), box)
    grown_query, grown_key, _, _, own_mask, *_ = op.call_args.args
    lengths = grown_query.shape[2], grown_key.shape[2]
    rows, columns = (
        slice(each.stop - length, each.stop) for each, length in zip((queries, keys), lengths, strict=True)
    )
    assert own_mask[:2] == lengths
    assert torch.equal(
        as_kernels_see(own_mask, lengths), as_kernels_see(mask, (19, 23))[:, batches, heads, rows, columns]
    )


def with_bias(query, key, value, bias, mask=None, **options):
    return attend(query, key, value, mask, lambda score, b, h, q, kv: score + bias[h, q, kv], **options)


@pytest.mark.slow
@on_ranks(3)
def test_captured_tensors_and_their_gradients():
    plain, bias, documents = operands(), torch.randn(4, 11, 13), torch.arange(13) // 5
    mask = mask_for(*plain[:2], lambda b, h, q, kv: documents[q] == documents[kv])
    with without_fallback():
        (expected := with_bias(*plain, whole_bias := leaf(bias), mask)).square().sum().backward()
        for dim, own_bias in (HEAD, leaf(bias)), (TOKEN, leaf(shard(bias, 0))):
            found = with_bias(*(shard(each, dim) for each in plain), own_bias, mask)
            found.square().sum().backward()
            assert_matches(found, expected, **CLOSE)
            assert_gradient_matches(own_bias, whole_bias, **CLOSE)
        assert_matches(with_bias(*plain, shard(bias, 1)), with_bias(*plain, bias), **CLOSE)


@pytest.mark.slow
@on_cpus(3)
def test_all_ranks_raise_if_a_captured_tensor_differs_or_is_too_short():
    split, bias = [shard(each, HEAD) for each in operands(kv_heads=4)], torch.randn(4, 11, 13)
    with pytest.raises(DifferentInputs, match="flex_attention"):
        with_bias(*split, bias + rank()).full_tensor()
    with pytest.raises(IndexError):
        with_bias(*split, bias[:3].clone())


@on_ranks(3, kind=slow_except([float, int], float), backend=exhaustive_except([None, "aot_eager"], None))
def test_all_ranks_raise_if_a_captured_number_differs(kind, backend):
    def sloped(query, key, value, slope):
        return flex_attention(query, key, value, lambda score, b, h, q, kv: score + slope / 4 * (q - kv))

    def let_it_change():
        if kind is float and torch.__version__ >= "2.14":  # later ones may refuse that for plain tensors too
            torch.compiler.reset()

    torch.compiler.reset()
    plain = operands(kv_heads=4)
    attend = torch.compile(sloped, backend=backend, fullgraph=True) if backend else sloped
    split = [shard(each, HEAD) for each in plain]
    if rank() == 0:  # for whose Dynamo the number is then no constant
        sloped(*plain, kind(7))
    let_it_change()
    assert_matches(attend(*split, kind(2)), sloped(*plain, kind(2)), **CLOSE)
    let_it_change()
    with pytest.raises(DifferentInputs, match="flex_attention"):
        attend(*split, kind(3 + rank())).full_tensor()


@pytest.mark.slow
@on_ranks(3, backend=exhaustive_except(["aot_eager", "inductor"], "aot_eager"))
def test_it_compiles_into_one_graph_with_the_collectives_of_eager_mode(backend):
    torch.compiler.reset()
    compiled = torch.compile(with_bias, fullgraph=True, backend=backend)
    # One rank has no head. Then no rank's tokens start at the edge of a block, and Dynamo makes the length symbolic.
    for dim, length in (HEAD, 100), (TOKEN, 150):
        plain, bias = [torch.randn(1, 2, length, 16) for _ in range(3)], torch.randn(2, length, length)
        mask = mask_for(*plain[:2], lambda b, h, q, kv: q + h >= kv, 32)
        split = [shard(each, dim)[..., :] for each in (*plain, bias)]  # views, as a model's are
        with torch.no_grad(), without_fallback():
            with trace() as eager:
                with_bias(*split, mask)
            with communicates(*(event.kind for event in eager.events)):
                found = compiled(*split, mask)
            assert_matches(found, with_bias(*plain, bias, mask), **CLOSE)


@pytest.mark.slow
@pytest.mark.exhaustive
@on_cpus(3)
def test_compiled_gradients_and_checks():
    def loss_terms(query, key, value):
        out, aux = with_bias(query, key, value, bias, mask, return_aux=AuxRequest(lse=True))
        return out + aux.lse.clamp(min=-9)[..., None]

    def compiled_if_split(*operands):
        return (compiled if isinstance(operands[1], ShardedTensor) else loss_terms)(*operands)

    torch.compiler.reset()
    (query, key, value), bias = operands(queries=2, keys=37), torch.randn(4, 2, 37)
    compiled, mask = torch.compile(loss_terms, fullgraph=True, backend="aot_eager"), mask_for(query, key)
    split = [query, shard(key, TOKEN), shard(value, TOKEN)]
    with with_backward_on_cpus(), without_fallback():
        assert_gradients_as_in_torch(compiled_if_split, split, **CLOSE)
        bias += rank()
        with pytest.raises(DifferentInputs, match="flex_attention"):
            compiled(*map(leaf, split))

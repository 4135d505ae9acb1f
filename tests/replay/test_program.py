"""Recording and replaying functions of plain tensors. The oracle is the function itself, on new values."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from sharded.kernels import native, prepared
from sharded.replay import simplifying
from sharded.replay.calls import CannotReplay
from sharded.replay.program import Program, ValueChanged, are_close
from sharded.replay.recorder import Recorder


def recorded(function, *inputs):
    recorder = Recorder([])
    with recorder.recording():
        result = function(*inputs)
    return recorder.calls, [recorder.view_of(result)]


def program_of(function, *inputs):
    return Program(*simplifying.for_outputs(*recorded(function, *inputs)), None, ())


def assert_replays(function, *inputs):
    program = program_of(function, *inputs)
    for _ in range(2):
        for each in inputs:
            each.normal_()
        program.run()
        torch.testing.assert_close(program.outputs[0], function(*inputs), rtol=1e-4, atol=1e-4)
    return program


STEPS = [
    lambda x, y: x * y + 1,
    lambda x, y: F.silu(x) * y,
    lambda x, y: torch.cat([-x[:, 3:], x[:, :3]], -1),
    lambda x, y: x.clone().add_(y, alpha=2),
    lambda x, y: x.clone().mul_(x),
    lambda x, y: x.masked_fill(y > 0, 0.5),
    lambda x, y: x.softmax(-1) + torch.arange(6),
    lambda x, y: torch.zeros(6, 6).index_add_(0, torch.tensor([5, 0, 0, 1, 2, 2]), x),
    lambda x, y: (x @ y.T).tanh(),
    lambda x, y: x.T.reshape(36).view(6, 6),
    lambda x, y: x.sort(0).values - x.sort(0).values.flip(0),
    lambda x, y: x * x.pow(2).mean(-1, keepdim=True).add(1).rsqrt(),
    lambda x, y: torch.empty_like(x).copy_(y) - x.double().float(),
    lambda x, y: F.gelu(x, approximate="tanh") / (y.abs() + 1),
    lambda x, y: y,
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_random_programs_replay_on_new_values(mode):
    for seed in range(25):
        generator = random.Random(seed)
        steps = [(generator.choice(STEPS), *generator.choices(range(at + 2), k=2)) for at in range(12)]

        def function(*inputs, steps=steps):
            values = list(inputs)
            for step, first, second in steps:
                values.append(step(values[first], values[second]))
            return torch.stack(values[-4:])

        torch.manual_seed(seed)
        with mode():
            assert_replays(function, torch.randn(6, 6), torch.randn(6, 6))


def test_views_constants_and_repeats_cost_nothing():
    def function(x):
        x.cos()
        return x.view(2, 3).T.exp() + x.view(2, 3).T.exp() * torch.arange(2.0).sqrt()

    calls, _ = simplifying.for_outputs(*recorded(function, torch.randn(6)))
    assert [str(each.function) for each in simplifying.apart_from_constants(calls)[1]] == [
        "aten.exp.default",
        "aten.mul.Tensor",
        "aten.add.Tensor",
    ]
    assert_replays(function, torch.randn(6))


def test_a_long_chain_needs_two_buffers_beside_its_result():
    def function(x):
        for _ in range(50):
            x = x.sin()
        return x

    assert assert_replays(function, torch.randn(100)).nbytes == 3 * 400


def test_attention_reads_heads_that_the_step_has_repeated_in_place():
    def function(query, cache):
        key, value = (each[:, :, None].expand(1, 2, 3, 40, 8).reshape(1, 6, 40, 8) for each in cache)
        return F.scaled_dot_product_attention(query, key, value, torch.arange(40)[None] < 9)

    assert assert_replays(function, torch.randn(1, 6, 1, 8), torch.randn(2, 1, 2, 40, 8)).nbytes < 6 * 40 * 8 * 4


@pytest.mark.skipif(native.cpu is None, reason="it needs the kernels")
def test_rotation_and_a_gated_activation_are_one_native_call():
    def function(x, cos, sin):
        rotated = x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin
        return F.silu(rotated) * x

    program = assert_replays(function, torch.randn(2, 3, 1, 8), torch.randn(2, 1, 1, 8), torch.randn(2, 1, 1, 8))
    assert [each.func for each in program._runs] == [prepared.run]


def test_a_kernel_that_differs_from_its_op_is_not_used():
    pointwise = prepared.pointwise
    with mock.patch.object(prepared, "pointwise", lambda name, *args: pointwise(name.replace("silu", "relu"), *args)):
        assert_replays(lambda x: F.silu(x) * 2, torch.randn(40))


@pytest.mark.parametrize("read", [lambda x: bool(x.max() > 5), lambda x: (x > 5).tolist()[0]])
def test_a_value_that_is_read_on_the_host_is_guarded(read):
    x = torch.zeros(3)
    calls, _ = recorded(lambda x: x + 1 if read(x) else x - 1, x)
    guard = Program(simplifying.for_reads(calls), [], None, ())
    x.fill_(4)
    guard.run()
    x.fill_(6)
    with pytest.raises(ValueChanged):
        guard.run()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[x > 0], "depends on a tensor's values"),
        (lambda x: torch.where(x > 0)[0], "depends on a tensor's values"),
        (lambda x: x * x.numpy()[0], "with numpy"),
        (lambda x: torch.tensor([x[0], x[1]]), "with tensor"),
        (lambda x: x.add_(1), "changes a tensor outside"),
    ],
)
def test_what_a_list_of_calls_cannot_repeat_is_refused(function, reason):
    x = torch.ones(3)
    with pytest.raises(CannotReplay, match=reason):
        recorded(function, x)
    assert x.tolist() == [1, 1, 1]


def test_only_rounding_passes_for_equal():
    x = torch.tensor([1.0, 2.0, -torch.inf, torch.nan, -3e38])
    assert are_close([x * (1 + 1e-6)], [x])
    for index, value in enumerate([1.1, torch.nan, 0, 0, 0]):
        other = x.clone()
        other[index] = value
        assert not are_close([other], [x])

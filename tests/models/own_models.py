"""Models as users write them. Their attributes have names that say nothing."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from sharded import ShardedTensor, trace
from tests.models.models import CLOSE
from tests.oracle import assert_gradient_matches, assert_matches, rank, without_fallback

WIDTH, SIZE, VOCABULARY = 24, 4, 53
HEADS = WIDTH // SIZE


class OwnLayerNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, 3e-3)


class OwnRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x) * self.weight


class Casting(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.type_as(x), self.bias)


def with_own_layers(model):
    for each in model.modules():
        if type(each) is nn.Linear:
            each.__class__ = Casting
    return model


class OddNorm(nn.Module):
    """No fused norm computes it."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.gain * x / (x.abs().mean(-1, keepdim=True) + 1)


def _heads(*parts):
    return [each.unflatten(-1, (-1, SIZE)).transpose(1, 2) for each in parts]


# Ways to take a fused layer's result apart.
FUSED = {
    "split": lambda x: _heads(*x.split(WIDTH, dim=2)),
    "chunk": lambda x: _heads(*x.chunk(3, -1)),
    "slices": lambda x: _heads(x[..., :WIDTH], x[..., WIDTH : 2 * WIDTH], x[..., 2 * WIDTH :]),
    "permute": lambda x: x.reshape(*x.shape[:2], 3, HEADS, SIZE).permute(2, 0, 3, 1, 4).unbind(),
    "index": lambda x: [x.view(*x.shape[:2], 3, HEADS, SIZE).permute(2, 0, 3, 1, 4)[at] for at in range(3)],
    "all heads": lambda x: x.view(*x.shape[:2], 3 * HEADS, SIZE).transpose(1, 2).chunk(3, 1),
    "by head": lambda x: x.view(*x.shape[:2], HEADS, 3 * SIZE).transpose(1, 2).chunk(3, -1),
    "by head, unbind": lambda x: x.view(*x.shape[:2], HEADS, 3, SIZE).transpose(1, 2).unbind(3),
}


class FusedAttention(nn.Module):
    def __init__(self, order, dropout=0.0, is_spelled_out=False):
        super().__init__()
        self.b, self.a = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.order, self.p, self.is_spelled_out, self.d = order, dropout, is_spelled_out, nn.Dropout(dropout)

    def forward(self, x, angles):
        q, k, v = FUSED[self.order](self.a(x))
        if self.is_spelled_out:
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
            y = self.d((q @ k.transpose(-2, -1) / 2).masked_fill(future, -torch.inf).softmax(-1)) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.p * self.training, is_causal=True)
        return self.d(self.b(y.transpose(1, 2).contiguous().view(x.shape)))


def _rotated(x, angles):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * angles.view(1, 1, *pairs.shape[2:])).flatten(3).type_as(x)


class GroupedAttention(nn.Module):
    def __init__(self, groups, is_fused):
        super().__init__()
        self.sizes = [WIDTH, groups * SIZE, groups * SIZE]
        self.a = nn.ModuleList(nn.Linear(WIDTH, each) for each in ([sum(self.sizes)] if is_fused else self.sizes))
        self.b = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, angles):
        q, k, v = _heads(*(self.a[0](x).split(self.sizes, -1) if len(self.a) == 1 else [each(x) for each in self.a]))
        q, k = _rotated(q, angles), _rotated(k, angles)
        if len(self.a) == 1:
            k, v = (each.repeat_interleave(HEADS // each.shape[1], 1) for each in (k, v))
        return self.b(
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
        )


class Gated(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.a = nn.Linear(37, WIDTH)
        self.b = nn.ModuleList(nn.Linear(WIDTH, each) for each in ([74] if is_fused else [37, 37]))

    def forward(self, x):
        gate, up = self.b[0](x).chunk(2, -1) if len(self.b) == 1 else [each(x) for each in self.b]
        return self.a(F.silu(gate) * up)


class TakingTurns(Gated):
    def __init__(self):
        super().__init__(is_fused=True)

    def forward(self, x):
        both = self.b[0](x)
        return self.a(F.silu(both[..., ::2]) * both[..., 1::2])


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 37), nn.GELU(), nn.Linear(37, WIDTH))


class Layer(nn.Module):
    def __init__(self, attention, feed_forward, norm):
        super().__init__()
        self.a, self.b, self.c, self.d = norm(WIDTH), attention(), norm(WIDTH), feed_forward()

    def forward(self, x, angles):
        x = x + self.b(self.a(x), angles)
        return x + self.d(self.c(x))


class GPT(nn.Module):
    def __init__(self, attention, feed_forward=mlp, norm=OwnLayerNorm, is_tied=True):
        super().__init__()
        self.a, self.b = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(64, WIDTH)
        self.c = nn.ModuleList(Layer(attention, feed_forward, norm) for _ in range(2))
        self.d, self.e = norm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        if is_tied:
            self.a.weight = self.e.weight

    def forward(self, ids):
        positions = torch.arange(ids.shape[1], device=ids.device)
        angles = torch.exp(1j * positions[:, None] / torch.arange(1, 1 + SIZE // 2, device=ids.device))
        x = self.a(ids) + self.b(positions)
        for layer in self.c:
            x = layer(x, angles)
        return self.e(self.d(x))


GPTS = {order: partial(GPT, partial(FusedAttention, order)) for order in FUSED} | {
    "spelled out": partial(GPT, partial(FusedAttention, "split", is_spelled_out=True), norm=nn.LayerNorm),
    "grouped": partial(GPT, partial(GroupedAttention, 3, False), partial(Gated, False), nn.RMSNorm, is_tied=False),
    "grouped and fused": partial(GPT, partial(GroupedAttention, 2, True), partial(Gated, True), nn.RMSNorm),
    "gate and up take turns": partial(GPT, partial(FusedAttention, "chunk"), TakingTurns),
    "own layers": lambda: with_own_layers(GPT(partial(FusedAttention, "split"), partial(Gated, True), OwnRMSNorm)),
    "own layers, grouped": lambda: with_own_layers(GPTS["grouped and fused"]()),
    "odd norm": partial(GPT, partial(GroupedAttention, 3, False), partial(Gated, False), OddNorm),
}


def diffusion_model(kind):
    """A model with two layers, and a function that makes its keyword arguments."""
    import diffusers

    sizes = {"num_attention_heads": 3, "attention_head_dim": 12, "in_channels": 4}
    if kind == "DiT":
        model = diffusers.DiTTransformer2DModel(**sizes, num_layers=2, sample_size=10, num_embeds_ada_norm=9)
        labels = {"timestep": torch.tensor([3, 7]), "class_labels": torch.tensor([1, 5])}
        return model, {"hidden_states": torch.randn(2, 4, 10, 10), **labels}
    common = {"timestep": torch.tensor([0.3, 0.7]), "encoder_hidden_states": torch.randn(2, 7, 10)}
    if kind == "Flux":
        text = {"joint_attention_dim": 10, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 4)}
        model = diffusers.FluxTransformer2DModel(**sizes, **text, num_layers=1, num_single_layers=1)
        places = {"img_ids": torch.rand(20, 3), "txt_ids": torch.rand(7, 3), "pooled_projections": torch.randn(2, 8)}
        return model, {"hidden_states": torch.randn(2, 20, 4), **places, **common}
    model = diffusers.WanTransformer3DModel(**sizes, out_channels=4, text_dim=10, ffn_dim=41, num_layers=2)
    return model, {"hidden_states": torch.randn(2, 4, 2, 6, 6), **common}


def with_random_weights(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=1 if parameter.ndim == 1 else 0.2)
    return model


def split_names(model):
    return {name for name, each in model.named_parameters() if isinstance(each, ShardedTensor)}


def _tensors(output):
    outputs = [output] if torch.is_tensor(output) else output.values() if isinstance(output, dict) else output
    return [each for each in outputs if each is not None]


def assert_runs_and_trains_alike(model, reference, *args, **kwargs):
    """Returns the number of collectives in a forward pass, and in a training step. The ranks' seeds differ."""
    with without_fallback(), torch.no_grad(), trace() as forward:
        found = _tensors(model.eval()(*args, **kwargs))
    with torch.no_grad():
        for own, expected in zip(found, _tensors(reference.eval()(*args, **kwargs)), strict=True):
            assert type(own) is torch.Tensor
            assert_matches(own, expected, **CLOSE)

    def step(model, seed):
        torch.manual_seed(seed)
        model.train().zero_grad()
        outputs = _tensors(model(*args, **kwargs))
        sum(each.sin().mean() for each in outputs).backward()
        return outputs[0]

    with without_fallback(), trace() as training:
        found = step(model, 7 + rank())
    assert_matches(found, step(reference, 7), **CLOSE)
    assert list(model.state_dict()) == list(reference.state_dict())
    for name, parameter in model.named_parameters():
        assert_gradient_matches(parameter, reference.get_parameter(name), rtol=1e-4, atol=1e-5)
    return len(forward.events), len(training.events)

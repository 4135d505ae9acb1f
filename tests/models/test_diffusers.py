"""Diffusers' models load slice by slice, run in their pipelines, and are saved whole. The oracle is diffusers alone."""

import json
from unittest import mock

import pytest
import safetensors.torch
import torch

from sharded import ShardedTensor, ShardingError, from_pretrained, parallelize
from sharded.cli import main
from sharded.errors import DifferentInputs
from sharded.models.files.lazy import LazyTensor
from tests.models.models import counting_reads
from tests.models.test_loading import held_bytes, tensors_of
from tests.oracle import rank, without_fallback
from tests.ranks import exhaustive_except, pool_of

pytestmark = pytest.mark.slow  # each process takes seconds to import diffusers
WEIGHTS = "diffusion_pytorch_model.safetensors"
HEADS = {"num_attention_heads": 3, "attention_head_dim": 16}


def dit(diffusers):
    transformer = diffusers.DiTTransformer2DModel(**HEADS, num_layers=2, sample_size=8, out_channels=8)
    return diffusers.DiTPipeline(transformer, diffusers.AutoencoderKL(), diffusers.DDIMScheduler())


def flux(diffusers):
    sizes = {"joint_attention_dim": 24, "pooled_projection_dim": 24, "axes_dims_rope": (4, 4, 8), "in_channels": 16}
    transformer = diffusers.FluxTransformer2DModel(**HEADS, num_layers=1, num_single_layers=1, **sizes)
    vae, scheduler = diffusers.AutoencoderKL(shift_factor=0.1), diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, vae, None, None, None, None, transformer)


def wan(diffusers):
    transformer = diffusers.WanTransformer3DModel(**HEADS, num_layers=2, text_dim=24, freq_dim=16, ffn_dim=96)
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    return diffusers.WanPipeline(None, None, vae, diffusers.UniPCMultistepScheduler(), transformer)


def built(family):
    import diffusers

    torch.manual_seed(0)
    pipeline = family(diffusers)
    pipeline.transformer.eval()
    return pipeline


def draw(pipeline, seed=0):
    text = torch.randn(2, 1, 5, 24, generator=torch.Generator().manual_seed(1)).to(pipeline.device)
    size = {"height": 16, "width": 16, "prompt_embeds": text[0]}
    prompt = {
        "DiTPipeline": {"class_labels": [3, 7]},
        "FluxPipeline": size | {"pooled_prompt_embeds": text[1, :, 0]},
        "WanPipeline": size | {"negative_prompt_embeds": text[1], "num_frames": 5},
    }[type(pipeline).__name__]
    pipeline.set_progress_bar_config(disable=True)
    torch.manual_seed(seed)
    return torch.from_numpy(pipeline(**prompt, num_inference_steps=3, output_type="np")[0])


def on_first_rank(function, *args, **kwargs):
    if rank() == 0:
        function(*args, **kwargs)
    torch.distributed.barrier()


def assert_same_tensors(found, expected):
    assert type(found) is type(expected) and found.dtype == expected.dtype
    torch.testing.assert_close(tensors_of(found), tensors_of(expected), rtol=0, atol=0)


def check_loading(folder, saving, loading):
    plain = built(wan).transformer
    on_first_rank(plain.save_pretrained, folder / "part", **saving)
    torch.manual_seed(rank())
    with counting_reads() as counts, mock.patch.object(LazyTensor, "_make_real", side_effect=AssertionError):
        model = from_pretrained(folder, subfolder="part", **loading)
    dtype = getattr(torch, loading.pop("dtype")) if "dtype" in loading else loading.pop("torch_dtype", None)
    assert_same_tensors(model, type(plain).from_pretrained(folder, subfolder="part", torch_dtype=dtype, **loading))
    assert not model.training and model.config.ffn_dim == 96
    assert held_bytes(model) < 0.7 * sum(each.nbytes for each in model.parameters())
    if dtype:
        assert {each.dtype for each in model.parameters()} == {dtype, torch.float32}
    else:
        assert sum(counts) == held_bytes(model)


@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        ({}, {}),
        ({"variant": "ema", "max_shard_size": "50KB"}, {"variant": "ema", "dtype": "bfloat16"}),
        ({"safe_serialization": False}, {"torch_dtype": torch.float16}),
    ],
)
def test_it_loads_what_diffusers_loads_and_reads_only_its_share(tmp_path, saving, loading):
    pool_of(3).run(check_loading, tmp_path, saving, loading)


def check_pipeline(folder, family):
    pipeline = built(family)
    on_first_rank(pipeline.save_pretrained, folder)
    model = from_pretrained(folder, subfolder="transformer")
    expected = draw(pipeline.to(model.device))
    pipeline = type(pipeline)(**pipeline.components | {"transformer": model}).to(model.device, torch.float32)
    assert any(isinstance(each, ShardedTensor) for each in model.parameters())
    with without_fallback():
        torch.testing.assert_close(draw(pipeline), expected, rtol=0, atol=1e-4)
    with pytest.raises(DifferentInputs, match="hidden_states"):
        draw(pipeline, seed=rank())


@pytest.mark.parametrize("family", [dit, flux, wan])
@pytest.mark.parametrize("ranks", exhaustive_except([2, 3, 4], 3))
def test_a_split_model_runs_in_its_pipeline_and_ranks_with_other_noise_raise(tmp_path, family, ranks):
    pool_of(ranks).run(check_pipeline, tmp_path, family)


def check_changes(change):
    import diffusers

    pipelines = built(flux), built(flux)
    parallelize(pipelines[0].transformer)
    shapes = {"A": (2, 48), "B": (48, 2)}
    lora = {f"transformer.transformer_blocks.0.attn.to_v.lora_{key}.weight": torch.randn(shapes[key]) for key in shapes}
    before = draw(pipelines[1])
    for each in pipelines:
        if change == "lora":
            each.load_lora_weights(dict(lora))
        elif change == "cache":
            each.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=5.0))
        else:
            each.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    found, expected = map(draw, pipelines)
    assert not torch.allclose(before, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("change", ["lora", "cache", "weights in fp8"])
def test_diffusers_own_changes_to_a_split_model(change):
    pool_of(3, "cpu").run(check_changes, change)


def check_saving(folder):
    pipeline, plain = built(dit), built(dit)
    model, load = parallelize(pipeline.transformer), type(plain.transformer).from_pretrained
    with mock.patch.object(LazyTensor, "_make_real", side_effect=AssertionError):
        for options in {"max_shard_size": "100KB"}, {}, {"safe_serialization": False}:  # each replaces the last
            model.save_pretrained(folder / "model", **options)
            assert_same_tensors(load(folder / "model"), plain.transformer)
            torch.distributed.barrier()
        pipeline.save_pretrained(folder / "pipeline", variant="ema")
    loaded = type(plain).from_pretrained(folder / "pipeline", variant="ema")
    assert_same_tensors(loaded.transformer, plain.transformer)
    assert_same_tensors(loaded.vae, plain.vae)
    for each in model, pipeline:
        with pytest.raises(TypeError, match="use_flashpack"):
            each.save_pretrained(folder / "refused", use_flashpack=True)
    parallelize(plain.transformer.transformer_blocks[0].ff, {"net.0.proj": "column", "net.2": "row"})
    with pytest.raises(ShardingError, match="this model has split weights"):
        plain.transformer.save_pretrained(folder / "refused")
    assert not (folder / "refused").exists()


def test_a_pipeline_is_saved_whole_and_so_is_its_model(tmp_path):
    pool_of(3).run(check_saving, tmp_path)


def check_refusals(folder):
    pipeline, part = built(dit), folder / "transformer"
    on_first_rank(pipeline.save_pretrained, folder)
    for error, message, name, options in [
        (ValueError, "is a pipeline.* Its models are 'transformer', 'vae'$", folder, {}),
        (ValueError, "is a pipeline", folder, {"subfolder": "scheduler"}),
        (ValueError, "is a pipeline", folder, {"auto_class": type(pipeline)}),
        (TypeError, "not DiTPipeline", part, {"auto_class": type(pipeline)}),
        (ValueError, "from_single_file", part / WEIGHTS, {}),
        (ValueError, "dtype must be", part, {"dtype": "auto"}),
        (OSError, "fp16", part, {"variant": "fp16"}),
        (ValueError, "lacks .* such as transformer_blocks.2", part, {"num_layers": 3}),
        (ValueError, "expected shape", part, {"attention_head_dim": 8}),
        (TypeError, "device_map", part, {"device_map": "auto"}),
        (TypeError, "low_cpu_mem_usage", part, {"low_cpu_mem_usage": False}),
    ]:
        with pytest.raises(error, match=message):
            from_pretrained(name, **options)
    own = folder / f"rank{rank()}"
    pipeline.transformer.save_pretrained(own)
    assert_same_tensors(from_pretrained(own, auto_class=type(pipeline.transformer)), pipeline.transformer)
    tensors = safetensors.torch.load_file(part / WEIGHTS)
    safetensors.torch.save_file({key: each + rank() for key, each in tensors.items()}, own / WEIGHTS)
    with pytest.raises((ValueError, RuntimeError), match="checkpoint"):
        from_pretrained(own)
    config = json.loads((own / "config.json").read_text())
    (own / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "gguf"}}))
    with pytest.raises(ValueError, match="is quantised"):
        from_pretrained(own)


def test_what_cannot_be_loaded_in_slices_is_refused_on_all_ranks(tmp_path, capsys):
    pool_of(3).run(check_refusals, tmp_path)
    for name in tmp_path, tmp_path / "transformer", tmp_path / "transformer/config.json":
        for command in ["fit"], ["generate", "--model"]:
            assert main([*command, str(name)]) == 2 and "is for diffusers" in capsys.readouterr().err

"""Inputs that fit a tiny model, found from its config and from the arguments that it takes."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tools.tiny.configs import FIRST_SPECIAL_TOKEN, PATCH, PATCHES_ACROSS

BATCH, PADDING = 2, 2
SAMPLES_PER_TOKEN, FRAMES_PER_TOKEN = 330, 8
# Most models that take loose patches want each one flat.
PATCH_SHAPES = {"kimi_k25": [-1, PATCH, PATCH], "paddleocr_vl": [-1, PATCH, PATCH]}


def example_inputs(model: PreTrainedModel, tokens: int) -> dict[str, Tensor]:
    """A batch of 2 for `forward` or `generate`, whose second row is padded. It doesn't depend on the caller's seed.

    A model that takes an image beside its text gets one in each row, whose placeholders come on top of `tokens`.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(tokens)
        inputs = _encoder_inputs(model, tokens)
        if model.config.is_encoder_decoder and _takes(model, "decoder_input_ids"):
            inputs["decoder_input_ids"] = _random_ids(tokens)
            inputs["decoder_input_ids"][:, 0] = 1
    return inputs


def _encoder_inputs(model: PreTrainedModel, tokens: int) -> dict[str, Tensor]:
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    if main in ("input_values", "inputs") and _takes(model, "input_values"):
        return _padded_on_the_right("input_values", torch.randn(BATCH, tokens * SAMPLES_PER_TOKEN))
    if main == "input_features":
        return _spectrograms(model, tokens)
    if main == "pixel_values" and not _takes(model, "input_ids"):
        return _images(model)
    if _takes(model, "pixel_values") and _vision_config(model):
        return _text_with_images(model, tokens)
    return _text(_random_ids(tokens))


def _random_ids(tokens: int) -> Tensor:
    return torch.randint(3, FIRST_SPECIAL_TOKEN, (BATCH, tokens))


def _text(ids: Tensor) -> dict[str, Tensor]:
    mask = torch.ones_like(ids)
    ids[1, :PADDING] = mask[1, :PADDING] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _padded_on_the_right(name: str, sound: Tensor) -> dict[str, Tensor]:
    mask = torch.ones(sound.shape[:2], dtype=torch.long)
    mask[1, -sound.shape[1] // 4 :] = 0
    return {name: sound, "attention_mask": mask}


def _spectrograms(model: PreTrainedModel, tokens: int) -> dict[str, Tensor]:
    config = getattr(model.config, "encoder_config", model.config)
    bins = _first_of(config, "feature_projection_input_dim", "input_feat_per_channel", "input_dim", "num_mel_bins")
    if config.model_type == "whisper":  # it takes one length only, with time last
        return {"input_features": torch.randn(BATCH, bins, 2 * config.max_source_positions)}
    return _padded_on_the_right("input_features", torch.randn(BATCH, tokens * FRAMES_PER_TOKEN, bins))


def _text_with_images(model: PreTrainedModel, tokens: int) -> dict[str, Tensor]:
    images, ids = _images(model), _random_ids(tokens)
    placeholder = _first_of(model.config, "image_token_id", "image_token_index")
    if _takes(model, "qformer_input_ids"):
        images["qformer_input_ids"] = _random_ids(3)
    if _takes(model, "cross_attention_mask") or placeholder is None:  # the image takes no place in the text
        return _text(ids) | images
    image_ids = torch.full((BATCH, _tokens_per_image(model, images)), placeholder)
    ids = torch.cat([ids[:, : PADDING + 1], image_ids, ids[:, PADDING + 1 :]], dim=1)
    marks = {name: (ids == placeholder).long() for name in ("mm_token_type_ids", "token_type_ids")}
    return _text(ids) | images | {name: mark for name, mark in marks.items() if _takes(model, name)}


@torch.no_grad()
def _tokens_per_image(model: PreTrainedModel, images: dict[str, Tensor]) -> int:
    if count := getattr(model.config, "num_query_tokens", None):
        return count
    owner = model.base_model if hasattr(model.base_model, "get_image_features") else model
    features = owner.get_image_features(**images, return_dict=True).pooler_output
    return sum(each.numel() // each.shape[-1] for each in features) // BATCH


def _images(model: PreTrainedModel) -> dict[str, Tensor]:
    """Random pixels, laid out as the model's image processor would."""
    config = _vision_config(model) or _first_of(model.config, "encoder") or model.config
    channels = _first_of(config, "num_channels", "in_channels") or 3
    patch, patches = getattr(config, "patch_size", None), PATCHES_ACROSS**2
    if _takes(model, "image_grid_thw"):
        frames = _first_of(config, "temporal_patch_size", "patch_temporal") or 1
        shape = PATCH_SHAPES.get(model.config.model_type, [-1])
        return {
            "pixel_values": torch.randn(BATCH * patches, channels * frames * patch**2).unflatten(1, shape),
            "image_grid_thw": torch.tensor([[1, PATCHES_ACROSS, PATCHES_ACROSS]] * BATCH),
        }
    if _takes(model, "image_position_ids"):
        patch = getattr(config, "model_patch_size", patch)
        positions = torch.cartesian_prod(*[torch.arange(PATCHES_ACROSS)] * 2)
        return {
            "pixel_values": torch.rand(BATCH, patches, channels * patch**2),
            "image_position_ids": positions.repeat(BATCH, 1, 1),
        }
    if _takes(model, "spatial_shapes"):
        return {
            "pixel_values": torch.randn(BATCH, patches, channels * patch**2),
            "spatial_shapes": torch.full((BATCH, 2), PATCHES_ACROSS),
            "pixel_attention_mask": torch.ones(BATCH, patches, dtype=torch.long),
        }
    size = getattr(config, "image_size", None) or 64
    height, width = (size, size) if isinstance(size, int) else size
    pixels = torch.randn(BATCH, channels, height, width)
    sizes = {"image_sizes": torch.tensor([[height, width]] * BATCH)} if _takes(model, "image_sizes") else {}
    if hasattr(model.config, "image_grid_pinpoints"):  # an overview and a single tile
        return {"pixel_values": torch.stack([pixels, pixels.flip(-1)], dim=1)} | sizes
    if _takes(model, "pixel_attention_mask"):  # a list of images for each row
        mask = torch.ones(BATCH, 1, height, width, dtype=torch.bool)
        return {"pixel_values": pixels.unsqueeze(1), "pixel_attention_mask": mask}
    if _takes(model, "aspect_ratio_ids"):  # a list of images for each row, and of tiles for each image
        tiles = config.max_num_tiles
        return {
            "pixel_values": torch.randn(BATCH, 1, tiles, channels, height, width),
            "aspect_ratio_ids": torch.ones(BATCH, 1, dtype=torch.long),
            "aspect_ratio_mask": torch.ones(BATCH, 1, tiles, dtype=torch.long),
        }
    return {"pixel_values": pixels} | ({} if config.model_type == "clip_vision_model" else sizes)


def _vision_config(model: PreTrainedModel) -> PreTrainedConfig | None:
    return _first_of(_first_of(model.config, "encoder") or model.config, "vision_config")


def _takes(model: PreTrainedModel, argument: str) -> bool:
    return argument in inspect.signature(type(model).forward).parameters


def _first_of(config: PreTrainedConfig, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)

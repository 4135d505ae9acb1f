"""Inputs that fit a tiny model."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tools.tiny_configs import FIRST_SPECIAL_TOKEN

BATCH, PADDING = 2, 2


def example_inputs(model: PreTrainedModel, tokens: int) -> dict[str, Tensor]:
    """A batch of 2, whose second row is padded on the left. It is the same on every call, whatever the seed is."""
    generator = torch.Generator().manual_seed(tokens)
    ids = torch.randint(3, FIRST_SPECIAL_TOKEN, (BATCH, tokens), generator=generator)
    mask = torch.ones_like(ids)
    ids[1, :PADDING] = mask[1, :PADDING] = 0
    return {"input_ids": ids, "attention_mask": mask}

"""Keeps a state-space layer, such as Mamba's, off the fused kernel that it uses for training on a GPU.

That kernel is handed the weight of the output projection, and reads its memory. In eval mode the layer computes the
same, with kernels that autograd can follow too, and calls its projection as a layer.
"""

import dis
from itertools import pairwise
from typing import Any

from torch import nn

from sharded.models import families
from sharded.models.trust import functions_of, runs_trusted_code
from sharded.nn.forwards import Forward
from sharded.nn.weights import group_of_model


def unfuse_scans(model: nn.Module) -> None:
    for module in model.modules():
        is_scan = hasattr(module, families.DECAY_RATES) and runs_trusted_code(module)
        if is_scan and group_of_model(getattr(module, "out_proj", None)) and _reads_that_weight(type(module)):
            _Unfused(module)


def _reads_that_weight(kind: type) -> bool:
    """Other layers, such as Jamba's, have no such kernel, and may need their mode."""
    operands = (each.argval for function in functions_of(kind) for each in dis.get_instructions(function))
    return ("out_proj", "weight") in pairwise(each for each in operands if isinstance(each, str))


class _Unfused(Forward):
    """The modules inside it stay in their own mode."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.module.training:
            return self.original(*args, **kwargs)
        self.module.training = False
        try:
            return self.original(*args, **kwargs)
        finally:
            self.module.training = True

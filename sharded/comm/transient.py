"""Marks the parameters that a module holds only while it runs, as under `fully_shard`.

Their memory is freed after the module's forward pass, and their gradients are taken right after its backward pass. So
neither a check nor a sum of theirs may wait for the end of the model's.
"""

from torch import Tensor

_IS_TRANSIENT = "_sharded_is_transient"


def mark_transient(parameter: Tensor) -> None:
    vars(parameter)[_IS_TRANSIENT] = True


def is_transient(tensor: Tensor) -> bool:
    return _IS_TRANSIENT in vars(tensor)

"""These ops factor, invert or solve each matrix of a batch."""

from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.registry import rule
from sharded.dispatch.steps import by_signature
from sharded.errors import NoRule
from sharded.layout.signatures import OpSignature

# For each operand, how many of its last dims make up one item of the batch.
_ITEM_DIMS = {
    """
    linalg.cholesky linalg.cholesky_ex linalg.cond linalg.det linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh
    linalg.inv linalg.inv_ex linalg.ldl_factor linalg.ldl_factor_ex linalg.lu linalg.lu_factor linalg.lu_factor_ex
    linalg.matrix_exp linalg.matrix_power linalg.matrix_rank linalg.pinv linalg.qr linalg.slogdet linalg.svd
    linalg.svdvals cholesky cholesky_inverse det geqrf inverse logdet matrix_exp matrix_power pinverse qr slogdet svd
    """: (2,),
    "linalg.vander": (1,),
    "linalg.solve linalg.solve_ex linalg.solve_triangular cholesky_solve": (2, 2),
    "linalg.householder_product": (2, 1),
    "linalg.lu_solve linalg.ldl_solve ormqr": (2, 1, 2),
}
# How many of the first operands must have the same batch dims. Others broadcast.
_ALIKE_BATCHES = {"householder_product": 2, "lu_solve": 2, "ldl_solve": 2, "ormqr": 3}
_BY_NAME = {name.removeprefix("linalg."): dims for names, dims in _ITEM_DIMS.items() for name in names.split()}


@rule(" ".join(_ITEM_DIMS))
def batched(call: Call, *args: Any, **options: Any) -> Step:
    """A split by batch moves no tensor data. The ranks tell each other of an error, such as a singular matrix, whose
    message then counts matrices within one shard. An error in the backward pass, such as that of a loss that depends on
    the phase of complex singular vectors, comes only from the rank that meets it. A split within the matrices is
    gathered.
    """
    operands, item_dims = call.operands, _BY_NAME[call.op]
    if len(operands) != len(item_dims) or (len(operands) > 1 and max(map(call.slot, operands)) >= call.positional):
        raise NoRule  # a tolerance for each matrix, or keywords that could come in any order
    if call.op == "matrix_exp" and compat.is_autocast_on():
        raise NoRule  # under CUDA's autocast, torch fails on a batch of one, which a shard may be
    if call.op in ("solve", "solve_ex"):
        item_dims = 2, _dims_of_right_side(*operands.values())
    dims = dict(zip(operands, item_dims, strict=True))
    if any(operands[name].ndim < count for name, count in dims.items()):
        raise NoRule
    batches = [operands[name].shape[:-count] for name, count in dims.items()]
    alike = batches[: _ALIKE_BATCHES.get(call.op, 1)]
    if len(set(alike)) > 1:
        raise NoRule  # torch refuses that, which the rehearsal would not show

    def stand_in(name: str, operand: Operand) -> Tensor:
        """One item, which is the identity if it is a matrix, since a matrix of ones is singular."""
        batch, item = operand.shape[: -dims[name]], operand.shape[-dims[name] :]
        made = (torch.eye if len(item) == 2 else torch.ones)(*item, dtype=operand.dtype, device=operand.device)
        return made.repeat(*(min(size, 1) for size in batch), *[1] * len(item))

    inputs = {name: " ".join(["...", *(f"{name}{dim}" for dim in range(count))]) for name, count in dims.items()}
    signature = OpSignature(inputs, ["..."], saved="?", open_ended=True)
    return by_signature(call, signature, rehearse=stand_in, may_fail=True)


def _dims_of_right_side(matrix: Operand, right: Operand) -> int:
    """Torch tells vectors from matrices by their shapes, so it must not come to another answer on a shard."""
    if right.ndim == 1 or right.shape == matrix.shape[:-1]:
        return 1
    if right.ndim == matrix.ndim - 1 and right.shape[-1] == matrix.shape[-2]:
        raise NoRule
    return 2

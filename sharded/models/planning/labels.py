"""Follows the features that linear layers give through a model's code, whatever that code is.

Each feature has a number, its *label*, and a stand-in for the layer gives that as its value. Ops that only move
elements therefore run as they are, views and writes included. An op that computes gives the labels of one operand, and
notes which other labels those *need*. Any op that is not known here loses the labels, so nothing is split round it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sharded import compat
from sharded.ops.pointwise import ACTIVATIONS

_FIRST = 1 << 23  # the value of label 0. From here on float32 holds every integer, and few other values are so large.
CALL = 1 << 12  # the work of any op, or of copying a module, in elements
_MANY = 1 << 20

_MOVING = """
    _unsafe_view cat clone constant_pad_nd copy flip gather index index_copy index_put index_select repeat roll
    select_scatter slice_scatter stack tril triu
"""
_ELEMENTWISE = f"{ACTIVATIONS} _prelu_kernel complex masked_fill native_dropout polar where"
_NORMS = "_fused_rms_norm native_layer_norm"  # only a statistic of each row would travel
_KINDS = {
    **dict.fromkeys(_MOVING.split(), "moves"),
    **dict.fromkeys(_ELEMENTWISE.split(), "elementwise"),
    **dict.fromkeys(_NORMS.split(), "norm"),
    **dict.fromkeys(["_softmax", "_safe_softmax", "_log_softmax"], "softmax"),
    **dict.fromkeys(["mm", "bmm", "addmm", "baddbmm"], "product"),
}


class Labels(TorchDispatchMode):
    """For one run. Tensors of labels have -1 where an element has none."""

    supports_higher_order_operators = True

    def __init__(self, most_work: float) -> None:
        super().__init__()
        self.count = self.ops = self.work = 0
        self._most_work = most_work
        self.queries: list[Tensor] = []  # the labels that were multiplied with other labels, from the left
        self.escaped: list[Tensor] = []  # those that went where they are needed whole
        self._needs: list[Tensor] = [torch.zeros(2, 0, dtype=torch.int64)]

    def new(self, count: int) -> Tensor:
        """The values of that many new labels."""
        self.count += count
        return torch.arange(self.count - count, self.count, dtype=torch.float32) + _FIRST

    def spend(self, elements: int) -> None:
        """A wrong guess at an argument may make very large tensors."""
        self.work += CALL + elements
        if self.work > self._most_work:
            raise MemoryError("its tensors grow too large")

    def of(self, tensor: Any) -> Tensor | None:
        """None if no element has a label."""
        if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
            return None
        if tensor.is_complex():
            pairs = self.of(torch.view_as_real(tensor.resolve_conj()))
            return None if pairs is None else self._merged(pairs, -1).squeeze(-1).expand(tensor.shape)
        if not (tensor.is_cpu and tensor.numel()) or tensor.itemsize < 4 or _is_weight(tensor):
            return None
        if tensor.max().item() < _FIRST:
            return None
        has_label = (tensor >= _FIRST) & (tensor < _FIRST + self.count)
        return torch.where(has_label, tensor - _FIRST, -1).long() if has_label.any() else None

    def escape(self, values: Any) -> None:
        self.escaped += [
            thinned(each).flatten() for each in map(self.of, compat.tree_leaves(values)) if each is not None
        ]

    def spread(self, labels: Tensor, numbers: Tensor) -> Tensor:
        """For each label, the largest of the numbers of those `labels` that are it or need it, and otherwise -1."""
        found = torch.full([self.count + 1], -1).scatter_reduce(0, labels % (self.count + 1), numbers, "amax")
        self._needs = [torch.cat(self._needs, 1)]
        users, needed = self._needs[0]
        while not (further := found.scatter_reduce(0, needed, found[users], "amax")).equal(found):
            found = further
        return found[:-1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(op, "overloadpacket"):
            if op.name() != "flex_attention":
                raise NotImplementedError(f"{op.name()} is not followed")
            return self._attention(*args[:3])
        kwargs, name = kwargs or {}, op.overloadpacket.__name__.rstrip("_")
        kind = _KINDS.get(name, "elementwise" if torch.Tag.pointwise in op.tags else None)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            kind = "moves"
        self.ops += 1
        if "c10d" in op.namespace or op.namespace == "sharded":
            raise NotImplementedError(f"{name} may communicate")
        if name == "_scaled_dot_product_flash_attention_for_cpu":
            return self._attention(args[0], args[1], args[2], kwargs.get("attn_mask"))[:2]
        if "empty" in name:  # its memory may hold old labels, and other ones on each rank
            return op(*args, **kwargs).zero_()
        operands = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        moves = kind == "moves" or name.startswith("new_") or name.endswith("_like")
        self.spend(0 if op.is_view else sum(each.numel() for each in operands if not _is_weight(each)))
        found = [] if moves else [each for each in map(self.of, operands) if each is not None]
        if not found:
            try:
                return _run(op, args, kwargs, operands)
            except (RuntimeError, IndexError):
                if not operands or any(self.of(each) is not None for each in operands):
                    raise
                return operands[0].detach()  # a made-up argument, such as rotary angles, may have any shape
        if name == "_to_copy" and kwargs.get("dtype", torch.float32).is_floating_point:
            return args[0].clone()  # half precision can't hold a label
        if kind == "elementwise":
            return self._elementwise(op, args, kwargs, operands, found)
        if kind == "product":
            return self._product(*operands[-2:])
        result = _run(op, args, kwargs, operands)
        results = [each for each in compat.tree_leaves(result) if isinstance(each, Tensor) and each.is_floating_point()]
        for each in results:
            if not _is_weight(each):
                each.fill_(1)
        if kind in ("norm", "softmax") and (labels := self.of(args[0])) is not None:
            _write(results[0], labels if kind == "norm" else self._merged(labels, args[1]))
        elif results and results[0].numel() >= operands[0].numel():  # a smaller one is a statistic
            self.escape(operands)
        return result

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> tuple:
        """The result, and two statistics of each row."""
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        scores = self._product(query, key.mT)
        if mask is not None:
            scores = self.__torch_dispatch__(torch.ops.aten.add.Tensor, (), (scores, mask))
        result = self._product(scores, value)
        like_query = torch.empty_like(query).copy_(result) if query.shape == result.shape else result
        return like_query, *torch.ones(2, *query.shape[:-1])

    def _elementwise(self, op: Any, args: Any, kwargs: Any, operands: list[Tensor], found: list[Tensor]) -> Any:
        try:
            result = op(*args, **kwargs)
        except RuntimeError:  # a made-up argument doesn't broadcast
            like = next(each for each in operands if self.of(each) is not None)
            result = like.new_empty(torch.broadcast_shapes(*(each.shape for each in found)))
        labels, *others = sorted(map(thinned, found), key=lambda each: -each.numel())
        for other in others:
            self._note(labels, other)
            labels = torch.where(labels < 0, other, labels)
        _write(result[0] if isinstance(result, tuple) else result, labels)
        return result

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        if left.shape[:-2] != right.shape[:-2] or left.shape[-1] != right.shape[-2]:
            raise RuntimeError(f"tensors of shapes {list(left.shape)} and {list(right.shape)} can't be multiplied")
        self.spend(left.shape[:-1].numel() * right.shape[-1])
        result = left.new_ones(*left.shape[:-1], right.shape[-1])
        rows, columns = self.of(left), self.of(right)
        if rows is not None:
            labels = self._merged(rows, -1)
            if columns is not None:
                self._note(labels, thinned(columns).flatten(-2).unsqueeze(-2))
                self.queries.append(labels.flatten())
            _write(result, labels)
        elif columns is not None:
            _write(result, self._merged(columns, -2))
        return result

    def _merged(self, labels: Tensor, dim: int) -> Tensor:
        """One label along `dim`, which needs the others."""
        labels = thinned(labels)
        largest = labels.amax(dim, keepdim=True)
        self._note(largest, labels)
        return largest

    def _note(self, users: Tensor, needed: Tensor) -> None:
        both = torch.broadcast_tensors(users, needed)
        self.spend(both[0].numel())
        pairs = torch.stack(both).flatten(1)
        self._needs.append(pairs[:, (pairs >= 0).all(0) & (pairs[0] != pairs[1])])


def _is_weight(tensor: Tensor) -> bool:
    """The stand-in for a weight is one element, expanded."""
    return tensor.numel() > _MANY and not any(tensor.stride())


def _run(op: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    """Work on large weights is skipped. The op might first copy them, as those of all experts."""
    if op.is_view or not any(map(_is_weight, operands)):
        return op(*args, **kwargs)
    args, kwargs = compat.tree_map_only(Tensor, lambda each: each.new_empty(each.shape, device="meta"), (args, kwargs))

    def made_up(result: Tensor) -> Tensor:
        one = torch.tensor(result.is_floating_point(), dtype=result.dtype).expand(result.shape)
        return one if result.numel() > _MANY else one.contiguous()

    return compat.tree_map_only(Tensor, made_up, op(*args, **kwargs))


def thinned(labels: Tensor) -> Tensor:
    """With length 1 in each dim along which nothing changes, such as that of the tokens."""
    for dim, length in enumerate(labels.shape):
        if length > 1 and labels.equal((first := labels.narrow(dim, 0, 1)).expand_as(labels)):
            labels = first
    return labels


def _write(target: Tensor, labels: Tensor) -> None:
    values = torch.where(labels < 0, 1, labels + _FIRST)
    if target.is_complex():
        target.copy_(values * (1 + 1j))
    elif target.is_floating_point():
        target.copy_(values)


def joined(labels: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(0, dtype=torch.int64), *labels])

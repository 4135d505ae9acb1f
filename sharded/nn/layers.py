"""Linear and embedding layers whose weights are ShardedTensors."""

from __future__ import annotations

import itertools
from abc import ABCMeta
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sharded import compat
from sharded.comm import Group
from sharded.errors import ShapeError
from sharded.layout import Split
from sharded.nn import local, traced
from sharded.nn.packed import PackedWeight
from sharded.nn.probing import computes_linear
from sharded.nn.products import product_of
from sharded.nn.transposed import is_transposed, transposed_variant
from sharded.nn.weights import Weights, device_facts, even_split_of
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of

Layer = TypeVar("Layer", bound="ParallelLayer")

_layer_counts: WeakKeyDictionary[Group, Iterator[int]] = WeakKeyDictionary()


class ParallelLayer(nn.Module):
    """Has the `state_dict` keys of the module that it was made from."""

    _replaces: ClassVar[type[nn.Module]]
    _is_traced = False  # whether a compiler gets its work, as `local.may_trace` explains

    def __init__(self, module: Any, weights: Weights) -> None:
        nn.Module.__init__(self)  # and not the stock class's, which would make weights
        self.training = module.training

    @classmethod
    def from_module(cls: type[Layer], module: nn.Module, process_group: ProcessGroup | None = None) -> Layer:
        """Makes the parallel twin of a stock layer, with rank 0's weights. Every rank must call this.

        Args:
            module: The layer to replace. It is left as it is.
            process_group: The ranks to split it over. It defaults to all of them.

        Example:
            >>> twin = sharded.nn.ColumnParallelLinear.from_module(torch.nn.Linear(4, 6))
            >>> list(twin.state_dict())
            ['weight', 'bias']
        """
        weights = Weights(process_group)

        def check() -> tuple[None, dict[str, Any]]:
            cls._check(module)
            return None, device_facts(module, weights.group)

        weights.group.run_and_agree("from_module", check)
        return cls(module, weights)

    @classmethod
    def _check(cls, module: nn.Module) -> None:
        """Raises ValueError unless this class computes what `module` does."""
        check_float(module)
        if not cls._is_stock(module):
            raise ValueError(
                f"{cls.__name__} replaces a stock nn.{cls._replaces.__name__}, not {type(module).__name__}"
            )
        cls._check_unmodified(module)

    @classmethod
    def _is_stock(cls, module: nn.Module) -> bool:
        return isinstance(module, cls._replaces) and type(module).forward is cls._replaces.forward

    @classmethod
    def _check_unmodified(cls, module: nn.Module) -> None:
        if compat.has_forward_hooks(module) or "forward" in vars(module):
            raise ValueError(f"this {type(module).__name__} has forward hooks, which {cls.__name__} would drop")
        extras = [name for name in module.state_dict() if name not in ("weight", "bias")]
        if extras:
            raise ValueError(f"this {type(module).__name__} also holds {extras}, which {cls.__name__} would drop")


def check_float(module: nn.Module) -> None:
    if "quantized" in type(module).__module__:
        raise ValueError("it is quantised; it must have plain float parameters")
    for name, parameter in module.named_parameters(recurse=False):
        is_float = (parameter.is_floating_point() or parameter.is_complex()) and parameter.itemsize > 1
        if (type(parameter) is not nn.Parameter and not _is_packed_and_whole(parameter)) or not is_float:
            raise ValueError(f"its {name} is quantised, lazy or sharded already; it must be a plain float parameter")


def _is_packed_and_whole(parameter: Tensor) -> bool:
    return type(parameter) is PackedWeight and parameter.packing.form is None


class ParallelLinear(ParallelLayer, metaclass=ABCMeta):
    _replaces = nn.Linear
    _splits_input: ClassVar[bool]
    weight: Any  # a ShardedTensor, unless the user has replaced or quantised it
    bias: Any

    def __init__(self, module: Any, weights: Weights, features: Split | None = None) -> None:
        super().__init__(module, weights)
        group, transposed, dim = weights.group, is_transposed(module), self._split_dim(module)
        features = features or even_split_of(group, module.weight, dim)
        self.weight = weights.split(module.weight, dim, features)
        if self._splits_input:
            self.register_parameter("bias", weights.whole(module.bias))
        else:
            self.register_parameter("bias", weights.split(module.bias, 0, features))
        self._keeps_segments, self._is_transposed = False, transposed
        self._number = next(_layer_counts.setdefault(group, itertools.count()))  # which is the same on all ranks
        self._fit_to_weight(group, features)
        if transposed:
            classes: Any = type(self), type(module)
            self.__class__ = transposed_variant(*classes)

    def _fit_to_weight(self, group: Group, features: Split) -> None:
        self._product = product_of(group, tuple(self.weight.shape), features, self._splits_input, self._is_transposed)
        self.in_features, self.out_features = self._product.in_features, self._product.out_features
        self._features, self._has_features = features, features.sizes[group.rank] > 0
        if self._is_transposed:
            self.nx, self.nf = self.in_features, self.out_features  # Conv1D's names for them

    def _follow_resized_weight(self) -> None:
        form, old = form_of(self.weight), self._product.weight_layout
        if form.layout.shape != old.shape and (features := form.layout.splits[old.split_dims[0]]):
            self._fit_to_weight(form.group, features)

    @classmethod
    def _split_dim(cls, module: nn.Module) -> int:
        input_dim, output_dim = (0, 1) if is_transposed(module) else (1, 0)
        return input_dim if cls._splits_input else output_dim

    @classmethod
    def _is_stock(cls, module: nn.Module) -> bool:
        if is_transposed(module) or super()._is_stock(module):
            return True
        return isinstance(module, nn.Linear) and computes_linear(module)

    def _in_block(self, input: Tensor, is_new: bool) -> Tensor:
        """`forward`, for a block that passes local tensors from its column layers to its row layer.

        An input that `is_new` has not been compared between the ranks yet.
        """
        raise NotImplementedError

    def _in_block_through(self, wrapper: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Takes and gives what `_in_block` does, but runs `wrapper`, which sees no local tensor."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        """The text between the brackets when the layer is printed.

        Example:
            >>> sharded.nn.RowParallelLinear.from_module(torch.nn.Linear(4, 6))
            RowParallelLinear(in_features=4, out_features=6, bias=True)
        """
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class ColumnParallelLinear(ParallelLinear, nn.Linear):
    """An `nn.Linear` whose output features are split over the ranks. Make one with `from_module`.

    Example:
        >>> layer = sharded.nn.ColumnParallelLinear.from_module(torch.nn.Linear(4, 6))
        >>> layer.weight.shape, layer.weight.local_tensor().shape
        (torch.Size([6, 4]), torch.Size([3, 4]))
    """

    _splits_input = False

    def forward(self, input: Tensor) -> Tensor:
        """Gives a result that is split on its last dim.

        Args:
            input: A plain tensor, or a ShardedTensor, which is gathered first.

        Example:
            >>> layer = sharded.nn.ColumnParallelLinear.from_module(torch.nn.Linear(4, 6))
            >>> layer(torch.ones(5, 4)).local_tensor().shape
            torch.Size([5, 3])
        """
        work = self._product.in_segments if self._keeps_segments else self._product.joined
        return self._product.boundary.run(work, self._is_traced, input, *compat.weight_and_bias(self))

    def _in_block(self, input: Tensor, is_new: bool) -> Tensor:
        work = self._product.of_new_input if is_new else self._product.own_features
        return local.kept(self._product.boundary.run(work, True, input, *compat.weight_and_bias(self)))

    def _in_block_through(self, wrapper: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            self.__dict__["_keeps_segments"] = True  # the block wants these very features back, so none may travel
            result = wrapper(input, *args, **kwargs)
        finally:
            self.__dict__["_keeps_segments"] = False
        if not isinstance(result, Tensor) or result.shape[-1:] != (self.out_features,):
            raise ShapeError(f"a wrapper around a column layer must give a tensor with {self.out_features} features")
        return self._product.boundary.part(result, -1, self._features).contiguous()


class RowParallelLinear(ParallelLinear, nn.Linear):
    """An `nn.Linear` whose input features are split over the ranks. Make one with `from_module`.

    Example:
        >>> layer = sharded.nn.RowParallelLinear.from_module(torch.nn.Linear(4, 6))
        >>> layer.weight.shape, layer.weight.local_tensor().shape
        (torch.Size([6, 4]), torch.Size([6, 2]))
    """

    _splits_input = True

    def forward(self, input: Tensor) -> Tensor:
        """Gives a pending sum, which the next norm or `full_tensor` reduces.

        Args:
            input: A plain tensor or a ShardedTensor. The result of a column layer needs no communication.

        Example:
            >>> layer = sharded.nn.RowParallelLinear.from_module(torch.nn.Linear(4, 6))
            >>> layer(torch.ones(5, 4))
            ShardedTensor([5, 6] with a pending sum, torch.float32, cpu)
        """
        product = self._product
        if not torch.compiler.is_compiling():  # ranks that took different branches would add up unrelated terms
            product.boundary.group.ledger.note_one("linear", "the number of the row layer", self._number)
        return product.boundary.run(product.sum_for_whole, self._is_traced, input, *compat.weight_and_bias(self))

    def _in_block(self, input: Tensor, is_new: bool) -> Tensor:
        if type(input) is ShardedTensor:
            return self(input)
        return self._product.boundary.run(self._product.sum, True, self._owned(input), *compat.weight_and_bias(self))

    def _in_block_through(self, wrapper: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(input) is not ShardedTensor:
            input = self._product.boundary.joined(self._owned(input), -1, self._features, keeps_segments=True)
        return wrapper(input, *args, **kwargs)

    def _owned(self, input: Tensor) -> Tensor:
        """A rank that owns no head has computed a repeated one."""
        return input if self._has_features else input[..., :0]


_EMBEDDING_OPTIONS = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}


class VocabParallelEmbedding(ParallelLayer, nn.Embedding):
    """An `nn.Embedding` whose vocabulary is split over the ranks. Make one with `from_module`.

    Example:
        >>> layer = sharded.nn.VocabParallelEmbedding.from_module(torch.nn.Embedding(10, 4))
        >>> layer.weight.local_tensor().shape
        torch.Size([5, 4])
    """

    _replaces = nn.Embedding

    def __init__(self, module: nn.Embedding, weights: Weights) -> None:
        super().__init__(module, weights)
        self.num_embeddings, self.embedding_dim = module.num_embeddings, module.embedding_dim
        self.padding_idx = module.padding_idx
        vars(self).update(_EMBEDDING_OPTIONS, scale_grad_by_freq=module.scale_grad_by_freq)
        self.weight = weights.split(module.weight, 0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_EMBEDDING_OPTIONS | state)  # older pickles lack them

    @classmethod
    def _check(cls, module: nn.Module) -> None:
        super()._check(module)
        if module.max_norm is not None:
            raise ValueError("an embedding with max_norm rewrites its weight, and can't be split")

    def forward(self, input: Tensor) -> Tensor:
        """Gives a pending sum, to which each rank adds the rows that it holds.

        Args:
            input: The token ids, which must be the same on every rank.

        Example:
            >>> layer = sharded.nn.VocabParallelEmbedding.from_module(torch.nn.Embedding(10, 4))
            >>> layer(torch.tensor([1, 7, 9]))
            ShardedTensor([3, 4] with a pending sum, torch.float32, cpu)
        """
        if local.may_trace(self._is_traced, input) and isinstance(self.weight, ShardedTensor):
            return traced.embedding(input, self.weight)
        ids = input.full_tensor() if isinstance(input, ShardedTensor) else input
        return F.embedding(ids, self.weight, self.padding_idx, scale_grad_by_freq=self.scale_grad_by_freq)

    def extra_repr(self) -> str:
        """The text between the brackets when the layer is printed.

        Example:
            >>> sharded.nn.VocabParallelEmbedding.from_module(torch.nn.Embedding(10, 4))
            VocabParallelEmbedding(10, 4)
        """
        return f"{self.num_embeddings}, {self.embedding_dim}"

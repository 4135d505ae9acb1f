"""The exceptions that users catch."""


class ShardingError(RuntimeError):
    """An op can't run on sharded tensors. Every rank raises it, and the tensors stay as they were.

    Example:
        >>> try:
        ...     sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 4).data_ptr()
        ... except sharded.ShardingError as error:
        ...     print(error)
        data_ptr can't run on a ShardedTensor; call it on .full_tensor() or .local_tensor()
    """


class CollectiveError(RuntimeError):
    """A rank died, came too late, or runs another collective than the others.

    Example:
        >>> def try_to_gather(x):
        ...     try:
        ...         return x.full_tensor()
        ...     except sharded.CollectiveError as error:
        ...         print("giving up:", error)
        >>> try_to_gather(sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 2))
        tensor([1., 1.])
    """


class DifferentInputs(CollectiveError, ValueError):
    """Ranks gave a model different arguments. Users may catch it as either type."""


class FallbackWarning(UserWarning):
    """An op has no sharding rule for a call, so it ran by gathering its operands. The result is right, but slow.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", sharded.FallbackWarning)
        ...     torch.trace(sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 2, 2))
        Traceback (most recent call last):
        sharded.FallbackWarning: trace has no sharding rule for this call, ...
    """


class BadIndexError(IndexError, RuntimeError):
    """An index is out of range. Torch raises one type or the other, depending on the op."""


class NoRule(Exception):
    """Raised by a rule that doesn't cover a call, which then runs by gathering. Users never see it."""


class ShapeError(ValueError, RuntimeError):
    """Shapes don't fit. Torch raises RuntimeError here and its old ShardedTensor ValueError, so this is both."""


def not_exportable(op: str) -> ShardingError:
    return ShardingError(f"{op} can't be exported: torch.export takes parallel layers, but no op on a ShardedTensor")

"""The exceptions that users catch."""


class ShardingError(RuntimeError):
    """An op that can't run on sharded tensors."""


class CollectiveError(RuntimeError):
    """A rank died, came too late, or disagrees with the others."""


class ShapeError(ValueError, RuntimeError):
    """Shapes don't fit. Torch raises RuntimeError here and its old ShardedTensor ValueError, so this is both."""

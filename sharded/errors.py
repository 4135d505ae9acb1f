"""The exceptions that users catch."""


class ShardingError(RuntimeError):
    """An op that can't run on sharded tensors."""


class CollectiveError(RuntimeError):
    """A rank died, came too late, or disagrees with the others."""


class FallbackWarning(UserWarning):
    """An op without a sharding rule ran by gathering its operands."""


class BadIndexError(IndexError, RuntimeError):
    """An index is out of range. Torch raises one type or the other, depending on the op."""


class NoRule(Exception):
    """Raised by a rule that doesn't cover a call, which then runs by gathering. Users never see it."""


class ShapeError(ValueError, RuntimeError):
    """Shapes don't fit. Torch raises RuntimeError here and its old ShardedTensor ValueError, so this is both."""

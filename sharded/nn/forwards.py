"""What stands in for the `forward` of a module that keeps its own code when it is split."""

from typing import Any

from torch import nn


class Forward:
    """Making one puts it in place. A subclass runs the module's own code with `original`."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self._earlier = vars(module).get("forward")
        vars(module)["forward"] = self

    def original(self, *args: Any, **kwargs: Any) -> Any:
        """Unlike a bound method, it follows later changes to the class."""
        if self._earlier is not None:
            return self._earlier(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

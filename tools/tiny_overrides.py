"""What the general rules for tiny configs can't know about single model types."""

from typing import Any

# Given to the full-size config before it is shrunk: what its defaults leave out.
DEFAULTS: dict[str, dict[str, Any]] = {}

# Given to the tiny config, also where it is part of another. A dict for a sub-config holds that one's overrides.
OVERRIDES: dict[str, dict[str, Any]] = {}

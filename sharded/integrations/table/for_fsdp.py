"""What `fully_shard` needs of torch."""

from sharded.integrations.applying import Integration

INTEGRATIONS: list[Integration] = []

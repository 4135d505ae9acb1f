"""What optimizers and `DistributedDataParallel` need of torch."""

from sharded.integrations.applying import Integration

INTEGRATIONS: list[Integration] = []

"""What training tools need of accelerate, transformers and TRL."""

from sharded.integrations.applying import Integration

INTEGRATIONS: list[Integration] = []

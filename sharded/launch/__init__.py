"""Starts ranks on this host, without a launcher."""

from sharded.launch.pool import Pool, spawn
from sharded.launch.rank import available_cores, join_group

__all__ = ["Pool", "available_cores", "join_group", "spawn"]

"""Starts ranks on this host, without a launcher."""

from sharded.launch.cores import available_cores
from sharded.launch.pool import Pool, spawn

__all__ = ["Pool", "available_cores", "spawn"]

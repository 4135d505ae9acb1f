"""Find where a sharded run goes wrong: dump its tensors, join them offline, and run `sharded compare`."""

from sharded.debug.dims import ParallelAxis, parse_dims
from sharded.debug.dumping import dump
from sharded.debug.recording import record
from sharded.debug.unshard import AxisInfo, compute_unshard_plan, execute_unshard_plan

__all__ = ["AxisInfo", "ParallelAxis", "compute_unshard_plan", "dump", "execute_unshard_plan", "parse_dims", "record"]

"""Turns a graph that works on ShardedTensors into one that works on this rank's plain tensors."""

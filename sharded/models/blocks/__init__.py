"""Runs attention, MLP and expert blocks on this rank's share of their heads, features or experts."""

"""Loads and saves a split model through transformers' own code."""

"""Whole models, and everything that the package knows about transformers."""

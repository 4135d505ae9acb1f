"""Lets the training tools of other packages work on split models."""

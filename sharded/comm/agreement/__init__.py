"""Checks that the ranks agree, at almost no cost while they do.

Each rank notes what it takes to be equal everywhere in a `ledger`, as `fingerprints`. A digest of its notes rides on
its next collective. Only if the digests differ do the ranks exchange the notes, and then all reach one `verdict`: they
raise together, or go on if they differ only by rounding. Values that lie on a GPU are compared `on_device`.
"""

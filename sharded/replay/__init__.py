"""Records what a rank does in one step as a flat list of calls on fixed buffers, and runs that again.

Nothing here knows of models or caches. `models/decoding/` says what a step is, and when its recording may be used.
"""

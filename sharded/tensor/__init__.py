"""The tensor subclasses, their state, and the functions that make them."""

"""Everything that we change in other packages. `table.py` lists it, and the other files apply it."""

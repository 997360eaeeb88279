"""A function with its transforms as one graph. `program.py` has the note that explains it."""

"""Running a distributed module a block at a time. `gatherer.py` explains how."""

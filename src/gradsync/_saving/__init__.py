"""`gs.save` and `gs.load`. Start at `api.py`."""

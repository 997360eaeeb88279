"""`gs.checkpoint`, and what a second run of its function must see."""

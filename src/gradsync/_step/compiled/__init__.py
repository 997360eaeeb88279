"""Compiling a loss and its backward passes. `_step/inlined/` puts them into the caller's graph if it can."""

"""Modules as pure functions, and putting values back into them."""

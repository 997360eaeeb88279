"""Optimizers as pure functions, and gradient clipping."""

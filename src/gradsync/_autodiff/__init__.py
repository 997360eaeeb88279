"""Differentiation on one rank: engines, tags, checkpoints and backward passes."""

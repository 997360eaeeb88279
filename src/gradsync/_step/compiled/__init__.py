"""The forward and backward passes as one compiled graph."""

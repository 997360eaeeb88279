"""Collectives over pytrees and data, and averaging."""

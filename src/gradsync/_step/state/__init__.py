"""Combining the ranks' state and their modules' buffers."""

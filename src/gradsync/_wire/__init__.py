"""Flat buffers: where each leaf lies in one, and one exchange of it between the ranks."""

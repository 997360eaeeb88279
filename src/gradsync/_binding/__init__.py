"""A module's tensors: where it keeps them, running it on others, and giving up stale ones."""

"""What `fn` returned: the names, kinds and counts of its losses, and their totals over the pieces."""

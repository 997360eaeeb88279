"""What a step does for one set of losses: its backward passes, their weights, and its buffer."""

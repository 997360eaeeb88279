"""The first stage of a step: its options, and the arguments of one call."""

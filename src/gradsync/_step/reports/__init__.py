"""Looking at a step: `step.explain` and `gs.verify`."""

"""`make gpu-check`: what only a GPU can show, in one table. Without a GPU the same checks run on the CPU."""

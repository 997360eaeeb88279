"""`gs.jit`: a whole training step as compiled graphs, with the exchanges between them."""

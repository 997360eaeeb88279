"""Recording the graph of `fn`: choosing an engine, running under it, and checking the graph."""

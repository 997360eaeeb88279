"""Starting a job: `gs.init` joins one, and `gs.launch` starts its processes."""

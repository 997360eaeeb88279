"""Walking a recorded graph back: passes, stopped tags, and handing the gradients over."""

"""The backward passes, and the way of their gradients into the result."""

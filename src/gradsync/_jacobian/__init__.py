"""One gradient for each loss, and the products between them."""

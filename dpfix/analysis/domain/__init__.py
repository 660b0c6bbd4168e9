"""The abstract values, how they merge, and what a run records about them."""

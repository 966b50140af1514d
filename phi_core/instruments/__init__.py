"""Save and load trained layers, and score text with them."""

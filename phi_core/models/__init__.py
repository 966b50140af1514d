"""Load a language model, and run any range of its blocks."""

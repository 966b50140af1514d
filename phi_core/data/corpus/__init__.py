"""Read files into documents, store them, and sample passages."""

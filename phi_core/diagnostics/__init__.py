"""Check that a device trains correctly, with models that need no download."""

"""Specs, results and stored metadata as pydantic models. Nothing here imports torch."""

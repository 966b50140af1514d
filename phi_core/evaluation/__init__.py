"""Measure a trained layer, and compute its verdict."""

"""Corpora, tokenization, windows, batches and generated text."""

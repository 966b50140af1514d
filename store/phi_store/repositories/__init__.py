"""Queries and updates of jobs, corpora, bands, tokens and workers."""

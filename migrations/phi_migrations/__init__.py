"""Alembic revisions, run by `phi_store.db.migration`."""

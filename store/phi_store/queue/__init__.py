"""Leases, scheduling, the Celery broker, and task planning."""

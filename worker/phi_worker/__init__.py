"""The Celery worker: a parent process that manages leases, and a child that runs the model."""

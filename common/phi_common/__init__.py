"""Code shared by the service and its client: REST resources, settings and logging."""

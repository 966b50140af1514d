"""The database engine, its tables and their JSON columns, and schema migration."""

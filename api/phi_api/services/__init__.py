"""The operations behind the routes. They own the transactions and the use of the artifact store."""

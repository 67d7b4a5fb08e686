"""The data directory and the database."""

"""`node backup` and `node restore`. A backup is a directory of a SQLite database, its files and a manifest."""

"""Console users and the audit log."""

"""The commands that validate and retrain a model on a site's own scans."""

"""The model bundles of a data directory."""

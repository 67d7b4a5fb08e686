"""Model bundles, and inference with their three networks."""

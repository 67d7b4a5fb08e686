"""Rebuilds the skeleton network."""

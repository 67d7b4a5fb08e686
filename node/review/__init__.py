"""Readers' reviews of scans: saving, signing, and export as training labels."""

"""Stores received instances, classifies duplicates and corrections, and assigns instances to scans."""

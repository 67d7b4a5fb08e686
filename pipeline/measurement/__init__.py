"""Anatomy, lesions, burden and image quality."""

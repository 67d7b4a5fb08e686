"""Builds the DICOM objects of a result from an `Analysis`. `sr_templates.objects` is the entry point."""

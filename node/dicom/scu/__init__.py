"""The node as a DICOM client: `association` connects and negotiates, and `services` sends the requests."""

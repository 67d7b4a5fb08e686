"""DICOM networking: the storage SCP, the SCU services, and verification of the configured peers."""

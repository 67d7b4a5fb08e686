"""The phantom, synthetic lesions, and DICOM datasets made from them."""

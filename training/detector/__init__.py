"""The detector network, its augmentation, loss and training loop."""

"""The summary image, and the colours, window and label layout that it shares with the presentation state."""

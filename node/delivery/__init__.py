"""The outbox, supersession and retraction."""

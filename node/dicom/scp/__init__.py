"""The C-STORE and C-ECHO SCP: `server` accepts connections, `negotiation` admits callers, `storage` stores."""

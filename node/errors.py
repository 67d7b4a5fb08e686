"""The error that a user can act on."""


class NodeError(Exception):
    """Its message is one line that names no patient. The command line prints it without a traceback."""


class DirectoryError(NodeError):
    """The LDAP directory is unreachable, or does not match the configuration."""

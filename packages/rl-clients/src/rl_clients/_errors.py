"""What can go wrong with a server. Every message names its address."""


class ServerError(RuntimeError):
    """A server refused a call, has unsuitable settings, or does not hold the trainer's weights."""


class NoServerError(ServerError):
    """No server is left to do the work. The message has each address, and what became of it."""


class Unavailable(ServerError):
    """A failure that another server, or this one later, may not have."""

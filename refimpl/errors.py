"""Every error that refimpl raises on purpose. All are exported from ``refimpl``."""


class RefimplError(Exception):
    """The base of refimpl's errors."""


class InvalidArgumentError(RefimplError, ValueError):
    """An argument, or the data in it, is not what the call needs."""


class BackendUnavailableError(RefimplError):
    """A device, library or compiler is missing. The message gives the cure."""


class CommTimeoutError(RefimplError):
    """A wait on a peer passed its deadline."""


class CommMismatchError(RefimplError):
    """The ranks of a group did not make the same call."""


class PeerFailedError(RefimplError):
    """Another rank raised, was killed or left early."""


class RaceError(RefimplError):
    """Two accesses to the same memory, one of them a write, have no order."""

"""The exceptions of the library, one for each `Error::Kind` of C++."""


class Error(Exception):
    """The base class. The message is one line that names the cause."""


class BadInputError(Error, ValueError):
    """A model, file, config or argument that cannot be used as it is."""


class SystemFailureError(Error, OSError):
    """A failure of disk, network or device. The same call may work later."""


class BudgetError(Error):
    """A budget or a quality gate that cannot be met."""

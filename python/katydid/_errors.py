class Error(RuntimeError):
    """Anything that stops Katydid from doing what was asked. The message names the cause."""

    __module__ = "katydid"


class InvalidRequest(Error, ValueError):  # noqa: N818 - its name in the C++ library
    """A request that cannot be served as written. Other requests are unaffected."""

    __module__ = "katydid"

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        """The argument at fault, where there is one."""

"""The one kind of error that users see."""


class StagewiseError(Exception):
    """A failure whose message names its cause and its cure.

    Attributes:
        code: A stable name for the kind of failure, given in `--json` output.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

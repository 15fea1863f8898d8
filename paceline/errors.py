"""Defines the errors that users see."""

import grpc

STOPPED = 75
"""The exit status of a run that a signal stopped: EX_TEMPFAIL, as it can be resumed."""


class PacelineError(Exception):
    """The message explains this failure in full, so it is shown without a traceback."""


class RefusedError(PacelineError):
    """This replica can never serve this run, so it need not try again."""


class CallError(PacelineError):
    """A call to a service failed, with the gRPC status `code`."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return self.args[1]


class InvalidError(CallError):
    """The request could never be served."""

    def __init__(self, message: str) -> None:
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, message)


class LineError(Exception):
    """A line of a file is wrong. Whoever knows the file's name reports it."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class Stopped(Exception):
    """A signal has asked this process to stop."""


def describe(error: BaseException) -> str:
    """Returns any error as a phrase for a log line or a status message."""
    if isinstance(error, grpc.aio.AioRpcError):
        return f"{error.code().name}: {error.details()}"
    if isinstance(error, PacelineError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

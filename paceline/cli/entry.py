"""Sets up the process, runs a command, and turns an error into an exit status."""

import os
import sys
import traceback

from paceline.cli.commands import app


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Fewer page faults for large CPU tensors.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else 1
    except Exception as error:
        code = _report(error)
    sys.stdout.flush()
    sys.stderr.flush()
    # Python would first wait for every thread, and one may be stuck with a dead peer.
    os._exit(code)


def _report(error: Exception) -> int:
    from paceline.errors import STOPPED, PacelineError, Stopped

    if isinstance(error, Stopped):
        print("Stopped. Add run.resume=true to continue.", file=sys.stderr)
        return STOPPED
    if isinstance(error, PacelineError):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    return 1

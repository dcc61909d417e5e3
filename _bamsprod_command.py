"""Starts the `bamsprod` command. It lies outside the package, so that Ctrl-C is quiet during the slow import."""

import gc
import io
import os
import signal
import sys


def _interrupted(number: int, frame: object) -> None:
    # Files are replaced atomically, so stopping at once is safe. An exception can be lost in a callback of JAX.
    os.write(2, b"\nbamsprod: interrupted. The same `train` command resumes from the last checkpoint.\n")
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupted)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Class names may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    from bamsprod_optax._checks import optional_import

    gc.disable()  # Imports make many objects and no garbage. Searching them takes a tenth of a short command's time.
    try:
        cli = optional_import("bamsprod_optax.training._cli", "train")
    except ModuleNotFoundError as error:
        raise SystemExit(f"bamsprod: {error}") from error
    finally:
        gc.freeze()
        gc.enable()
    cli.main()

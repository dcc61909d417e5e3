"""The `bamsprod` command, and a function that runs it in this process."""

import os
from typing import Any

from bamsprod_optax._checks import optional_import

__all__ = ["run"]


def run(command: str, *arguments: str | os.PathLike[str], **flags: Any) -> dict[str, Any]:
    """Runs a `bamsprod` command in this process, as a notebook must, since a TPU serves one process at a time.

    It prints what the command prints. A failure is raised, and so is `KeyboardInterrupt`; the same call then resumes.

    Args:
        command: `"train"`, `"evaluate"`, `"predict"`, `"export"` or `"generate"`.
        *arguments: The command's paths, such as a run's folder.
        **flags: Its flags, with `_` for `-`. `True` gives a switch, a list several values, and `None` nothing.

    Returns:
        The results by name. The trainer's page lists them.

    Examples:
        >>> from bamsprod_optax import training
        >>> training.run("train", steps=0)
        Traceback (most recent call last):
        ValueError: argument --steps: 0 is not in [1, 2147483648)
    """
    words = [command]
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, list | tuple):
            words += [flag, *map(str, value)] if value else []
        elif value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={value}")
    words += ["--", *map(str, arguments)] if arguments else []
    return optional_import("bamsprod_optax.training._cli", "train").run(words)

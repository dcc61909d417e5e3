import sys

import _bamsprod_command
from bamsprod_optax._checks import optional_import

if __name__ == "__main__":
    if "bamsprod_optax.training" in sys.orig_argv:
        _bamsprod_command.main()
    else:  # A notebook's `%run`. The kernel's signals and garbage collector are not ours to change.
        optional_import("bamsprod_optax.training._cli", "train").main()

"""The `katydid` command, which shares the module's copy of the engine."""

import os
import signal
import sys

from ._native import run_program


def main() -> int:
    # Python's own settings would hide Ctrl-C and a closed pipe from native code.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return run_program([os.fsencode(argument) for argument in sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())

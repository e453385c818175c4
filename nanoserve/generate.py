"""python -m nanoserve.generate: the command. Its code is in cli/."""

import os
import sys
from contextlib import suppress

from nanoserve.cli import flags
from nanoserve.cli.signals import leave_at_once_on_signals
from nanoserve.refusals import BadInput


def main(argv: list[str]) -> int:
    with suppress(BadInput):  # which is reported below
        flags.parse(argv)  # --help ends the program here
    from nanoserve.cli.main import main  # imports torch, which takes seconds

    return main(argv)


if __name__ == "__main__":
    leave_at_once_on_signals()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    sys.exit(main(sys.argv[1:]))

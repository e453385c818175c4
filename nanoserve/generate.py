"""python -m nanoserve.generate: the command. Its code is in cli/."""

import os
import sys

from nanoserve.cli.signals import leave_at_once_on_signals


def main(argv: list[str]) -> int:
    from nanoserve.cli.main import main  # takes seconds, so the signals are seen to first

    return main(argv)


if __name__ == "__main__":
    leave_at_once_on_signals()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    sys.exit(main(sys.argv[1:]))

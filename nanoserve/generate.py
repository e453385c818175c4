"""python -m nanoserve.generate: the command. Its code is in cli/."""

import os
import sys

from nanoserve.cli.main import main

if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    sys.exit(main(sys.argv[1:]))

import io
import sys

import pytest

from nanoserve.generate import main


@pytest.fixture
def run(folder, capsys, monkeypatch):
    """Run the command in this process. Returns its standard output and its standard error."""

    def run(*args, stdin="", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        basics = ["--model", folder, "--device", "cpu", "--max-tokens", 6, "--no-freeze-gc"]
        assert main([*map(str, basics + list(args))]) == status
        out, err = capsys.readouterr()
        if status == 2:
            assert out == "" and err.startswith("error: ") and err.count("\n") == 1
        return out, err

    return run

"""--chat, through a pipe and on a real terminal."""

import io
import os
import re
import select
import signal
import subprocess
import sys

import pytest

from nanoserve.generate import main
from tests import tiny

CACHED = re.compile(r"(\d+) of (\d+) prompt tokens from the prefix cache")


@pytest.fixture
def chat(folder, capsys, monkeypatch):
    def chat(typed, *args, status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        basics = ["--chat", "--model", folder, "--device", "cpu", "--no-freeze-gc"]
        basics += ["--temperature", 0, "--regex", "[a-z]{12}"]
        assert main([*map(str, basics + list(args))]) == status
        return capsys.readouterr()

    return chat


def test_each_turn_sees_those_before_it(chat, folder):
    out, err = chat("hello\n\ncats\n", "--system", "the quick brown fox jumps over the lazy dog")
    first, second = out.splitlines()
    texts = "the quick brown fox jumps over the lazy dog", "hello", first, "cats"
    roles = "system", "user", "assistant", "user"
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]
    prompt = tiny.engine(folder).engine.render_chat(messages, add_generation_prompt=True)
    (none, first_length), (cached, length) = (map(int, pair) for pair in CACHED.findall(err))
    assert none == 0 and first_length - 16 < cached and length == len(prompt["prompt_token_ids"])
    assert len(second) == 12


def test_a_line_that_outgrows_the_context_loses_nothing(chat):
    out, err = chat("hello\n" + "z" * 200 + "\ncats\n", "--max-model-len", 100)
    assert out == chat("hello\ncats\n")[0]
    assert "outgrows the context of 100 tokens" in err


@pytest.mark.parametrize(
    "flags", [["a"], ["--input", "x"], ["--output", "-"], ["--raw"], ["--n", 2]]
)
def test_flags_that_make_no_sense_in_a_conversation(chat, flags):
    assert "--chat takes" in chat("", *flags, status=2)[1]


def test_a_bad_pattern_ends_the_program_before_the_first_turn(chat):
    assert "The grammar" in chat("", "--regex", "(", status=2)[1]


@pytest.fixture
def terminal(folder):
    """Starts the command on a terminal. Gives its process, a way to type, and a way to wait."""
    import pty

    ours, theirs = pty.openpty()
    processes, seen = [], [""]

    def start(*args):
        basics = ["-m", "nanoserve.generate", "--model", folder, "--device", "cpu"]
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        command = [sys.executable, *map(str, [*basics, *args])]
        processes.append(subprocess.Popen(command, env=tiny.environment(), **streams))
        return processes[0]

    def wait_for(pattern):
        while not (found := re.search(pattern, seen[0])):
            assert select.select([ours], [], [], 120)[0], seen[0]
            seen[0] += os.read(ours, 4096).decode(errors="replace")
        seen[0] = seen[0][found.end() :]
        return found

    yield start, lambda keys: os.write(ours, keys), wait_for
    for process in processes:
        process.kill()
        process.wait()
    os.close(ours), os.close(theirs)


@tiny.needs_linux
@pytest.mark.slow
def test_ctrl_c_stops_a_reply_and_ctrl_d_the_program(terminal):
    start, press, wait_for = terminal
    process = start("--chat", "--backend", "torch", "--regex", "q{450}", "--max-tokens", 450)
    wait_for(">>> ")
    press(b"the quick brown fox jumps over the lazy dog\n")
    wait_for("qqq")
    process.send_signal(signal.SIGINT)
    wait_for(r"(?s)stopped.*>>> ")
    press(b"again\n")
    assert int(wait_for(CACHED)[1]) >= 16  # the interruption has not emptied the cache
    wait_for(">>> ")
    press(b"\x04")
    assert process.wait(60) == 0


@tiny.needs_linux
def test_with_no_prompt_the_error_names_it(terminal):
    start, _, wait_for = terminal
    process = start()
    wait_for("--chat")
    assert process.wait(60) == 2

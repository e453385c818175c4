"""Run some requests on the real engine, and write a page that shows every step.

    python docs/examples/timeline.py --out timeline.html
    python docs/examples/timeline.py --out mine.html --every 2 "Name a colour." "Name a fruit."

Without prompts it plays a built-in scene. It also takes the flags that
`python -m nanoserve.generate --help` lists, for the prompts, the sampling and the engine.
docs/timeline.md says how to read the page.
"""

import argparse
import sys
from pathlib import Path

from steps.scenes import SCENES

ROOT = Path(__file__).resolve().parents[2]


def step_numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """This program's own flags, and the other arguments, which are the command's."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s [options] [PROMPT ...]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--out", type=Path, default="timeline.html", metavar="FILE", help="the page (%(default)s)"
    )
    parser.add_argument("--scene", choices=SCENES, help="built-in prompts and flags (tour)")
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--arrivals", type=step_numbers, metavar="N,N,...", help="the step at which each arrives"
    )
    group.add_argument("--every", type=int, metavar="N", help="a prompt arrives every N steps")
    parser.add_argument(
        "--step-timeout",
        type=int,
        default=60,
        metavar="SECONDS",
        help="stop a step that takes longer; 0 never does (%(default)s)",
    )
    end = arguments.index("--") if "--" in arguments else len(arguments)  # only prompts follow
    own, others = parser.parse_known_args(arguments[:end])
    return own, others + arguments[end:]


def record(own: argparse.Namespace, others: list[str]) -> int:
    # In a student's copy of the project, nanoserve must be that copy's, whichever is installed.
    sys.path.insert(0, str(ROOT))
    from steps import page, plan, play

    from nanoserve import LLM
    from nanoserve.cli.results import harmless
    from nanoserve.refusals import BadInput

    try:
        wanted = plan.read(own, others)
        llm = LLM(**wanted.engine_options)
        arrivals = plan.make_requests(wanted, llm)
    except BadInput as error:
        print("error:", harmless(" ".join(str(error).split())), file=sys.stderr)
        return 2

    with llm:
        recording = play.play(llm, arrivals, own.step_timeout)
        if recording.failure:
            print(harmless(recording.failure.traceback), file=sys.stderr)
        try:
            page.write(own.out, wanted.title, recording)
        except OSError as error:
            print(f"error: Cannot write {own.out}: {error.strerror}.", file=sys.stderr)
            return 2
        print(harmless(page.summary(recording)))
        print(f"The engine is the one in {ROOT}, and the page is {own.out}.")
    return recording.failure.status if recording.failure else 0


def main(arguments: list[str]) -> int:
    """The exit status is 1 if the engine failed, and 2 for bad input."""
    try:
        return record(*parse(arguments))
    except KeyboardInterrupt:  # outside the steps, where there is nothing to save
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

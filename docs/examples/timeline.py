"""Run some requests on the real engine, and write a page that shows every step.

    python docs/examples/timeline.py --out timeline.html
    python docs/examples/timeline.py --out mine.html --every 2 "Name a colour." "Name a fruit."

Without prompts it plays a built-in scene. It also takes the flags that
`python -m nanoserve.generate --help` lists, for the prompts, the sampling and the engine.
docs/timeline.md says how to read the page.
"""

import argparse
import sys
import traceback
from pathlib import Path

from steps import page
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


def input_file(others: list[str]) -> str | None:
    """The command's own parser is a part of the package, which may not even import."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--input", nargs="?")
    return parser.parse_known_args(others)[0].input


def record(own: argparse.Namespace, others: list[str]) -> int:
    """Writes a page wherever the engine fails: on import, as it starts, or in a step."""
    # In a student's copy of the project, nanoserve must be that copy's, whichever is installed.
    sys.path.insert(0, str(ROOT))
    try:
        from steps.run import Run

        run = Run(own, others)
    except page.NoPage:
        raise
    except KeyboardInterrupt:
        raise page.NoPage("Interrupted before the first step.", status=130) from None
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        page.write_traceback(own.out, "The engine did not start", error)
        print("The engine did not start.")
        return 1
    return run.play_and_write()


def main(arguments: list[str]) -> int:
    """The exit status is 1 if the engine failed, and 2 for bad input."""
    own, others = parse(arguments)
    try:
        page.check_place(own.out, input_file(others))
        status = record(own, others)
    except page.NoPage as error:
        print("error:", error, file=sys.stderr)
        if own.out.is_file():
            print(f"No page was written, so {own.out} is not of this run.", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:  # after the steps, when the page has been saved
        return 130
    print(f"The engine is the one in {ROOT}, and the page is {own.out}.")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

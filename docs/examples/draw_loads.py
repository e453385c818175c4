"""Run a kernel in Triton's interpreter, and draw which program loaded which part of memory.

    python docs/examples/draw_loads.py docs/examples/ladder/attention_3_pages.py
    python docs/examples/draw_loads.py kernels/attention.py --seq-lens 40 21 --query-lens 40 1

docs/ladder/draw-loads.md says how to read the picture.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from loads.settings import BadInput, Settings

ROOT = Path(__file__).resolve().parents[2]
LADDER = "docs/examples/ladder"
# The pictures in docs/figures, and the arguments that draw them.
FIGURES = {
    "loads-matrix-product.svg": f"{LADDER}/matrix_product.py",
    "loads-one-query.svg": f"{LADDER}/attention_1_one_query.py --heads 2",
    "loads-online-softmax.svg": f"{LADDER}/attention_2_online_softmax.py --heads 2",
    "loads-pages.svg": f"{LADDER}/attention_3_pages.py --heads 2 --follow 23",
    "loads-separate-heads.svg": f"{LADDER}/attention_3_pages.py",
    "loads-grouped-heads.svg": f"{LADDER}/attention_4_grouped_heads.py",
    "loads-split-kv.svg": f"{LADDER}/attention_5_split_kv.py --heads 2 --kv-heads 1",
    "loads-causal.svg": f"{LADDER}/attention_6_causal.py --seq-lens 56 --heads 1 --kv-heads 1",
    "loads-pivot-search.svg": f"{LADDER}/sampling_3_pivot_search.py",
    "loads-engine.svg": "kernels/attention.py --seq-lens 40 21 12 --query-lens 40 1 1 --heads 4",
}


def make_parser() -> argparse.ArgumentParser:
    """A flag that is not given is left out of the result, so that a useless one can be refused."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    usual = Settings()
    parser.add_argument(
        "file", nargs="?", default=None, help="a rung, or a kernel of the engine or of a lab"
    )
    parser.add_argument("--out", metavar="FILE", help="where the picture goes (loads.svg)")
    parser.add_argument("--redraw", action="store_true", help="redraw the pictures in docs/figures")

    group = parser.add_argument_group("attention")
    group.add_argument(
        "--seq-lens", type=int, nargs="+", help=f"each sequence's tokens ({usual.seq_lens[0]})"
    )
    group.add_argument("--heads", type=int, help=f"query heads ({usual.heads})")
    group.add_argument("--kv-heads", type=int, help=f"KV heads ({usual.kv_heads})")
    group.add_argument("--head-dim", type=int, help=f"numbers in a key ({usual.head_dim})")
    group.add_argument("--block-size", type=int, help=f"slots in a block ({usual.block_size})")
    group.add_argument("--follow", type=int, metavar="POSITION", help="work out its key's address")

    group = parser.add_argument_group("the engine's attention")
    group.add_argument("--query-lens", type=int, nargs="+", help="each sequence's new tokens (1)")
    group.add_argument(
        "--processors", type=int, help=f"multiprocessors to plan for ({usual.processors})"
    )
    group.add_argument("--window", type=int, help="positions that a token sees, in lab 4 (all)")

    group = parser.add_argument_group("sampling")
    group.add_argument("--vocab-size", type=int, help=f"logits in a row ({usual.vocab_size})")
    group.add_argument("--temperature", type=float, help=f"as in a request ({usual.temperature})")
    group.add_argument("--top-k", type=int, help=f"as in a request ({usual.top_k})")
    group.add_argument("--top-p", type=float, help=f"as in a request ({usual.top_p})")

    group = parser.add_argument_group("matrix products")
    group.add_argument("--tokens", type=int, help=f"rows of x ({usual.tokens})")
    group.add_argument("--in-features", type=int, help=f"a token's inputs ({usual.in_features})")
    group.add_argument("--out-features", type=int, help=f"its outputs ({usual.out_features})")

    group = parser.add_argument_group("LoRA, in lab 5")
    group.add_argument("--lora-slots", type=int, nargs="+", help="each token's slot (0 -1 1)")
    group.add_argument("--max-loras", type=int, help=f"slots in all ({usual.max_loras})")
    group.add_argument("--rank", type=int, help=f"rows of a slot's A and B ({usual.rank})")
    return parser


def draw(path: Path, out: Path, given: dict[str, Any]) -> bool:
    """Write the picture and print its figures. Returns whether the kernel's result was right."""
    if not path.is_file():
        raise BadInput(f"There is no file {path}. The rungs are in {LADDER}.")
    if out.suffix != ".svg":
        raise BadInput(f"The picture is SVG, so --out must end in .svg, and {out} does not.")

    # Only the interpreter shows its loads, and it must be on before these import Triton.
    os.environ["TRITON_INTERPRET"] = "1"
    for folder in ROOT / LADDER, ROOT:
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    from kernelkit.traces import bytes_by_argument
    from loads import experiment, panels, svg

    result = experiment.run(path, given)
    try:
        out.write_text(svg.draw(result), encoding="utf-8")
    except OSError as error:
        raise BadInput(f"Cannot write {out}: {error.strerror}.") from error

    print(f"{path.name}: {result.case.description}")
    print("Bytes loaded from each argument:")
    for argument, size in bytes_by_argument(result.traces).most_common():
        print(f"  {argument:20}{size:12,}")
    loaded = panels.loaded_bytes(result)
    least = result.case.least_bytes
    print(
        f"It loaded {loaded:,} bytes of {' and '.join(result.case.watched)}, which is "
        f"{loaded / least:.2f} times the least possible, {least:,}."
    )
    if result.mistake is None:
        print("The result agrees with the reference.")
    else:
        print(f"WRONG: {result.mistake}.")
    print(f"The picture is in {out}.")
    return result.mistake is None


def redraw(folder: Path) -> bool:
    all_right = True
    for name, arguments in FIGURES.items():
        given = vars(make_parser().parse_args(arguments.split()))
        path = ROOT / given.pop("file")
        all_right &= draw(path, folder / name, given)
    return all_right


def main(arguments: list[str]) -> int:
    """The exit status is 1 if the kernel's result is wrong, and 2 if nothing could be drawn."""
    parser = make_parser()
    given = vars(parser.parse_args(arguments))
    file = given.pop("file")
    try:
        if given.pop("redraw", False):
            if file is not None or given:
                raise BadInput("--redraw takes no other arguments.")
            is_right = redraw(ROOT / "docs/figures")
        elif file is None:
            raise BadInput(f"Name a kernel's file, such as {LADDER}/attention_3_pages.py.")
        else:
            out = Path(given.pop("out", "loads.svg"))
            is_right = draw(Path(file), out, given)
    except BadInput as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

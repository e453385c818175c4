"""docs/examples/draw_loads.py draws what a kernel really loaded, and the lessons show it."""

import importlib
import re
from xml.etree import ElementTree

import pytest

from tests import tiny

pytestmark = [
    pytest.mark.slow,
    tiny.needs_triton,
    pytest.mark.skipif(tiny.DEVICE == "cuda", reason="only the interpreter records loads"),
]
EXAMPLES = tiny.ROOT / "docs/examples"
PAGES = "docs/examples/ladder/attention_3_pages.py"
GROUPED = "docs/examples/ladder/attention_4_grouped_heads.py"
PRODUCT = "docs/examples/ladder/matrix_product.py"
SVG = "{http://www.w3.org/2000/svg}"
LEAST = 2 * 37 * 2 * 32 * 4  # K and V, positions, KV heads, head_dim, bytes in fp32
KEY_LOAD = "k = tl.load(keys_ptr + kv_offsets, mask=kv_mask, other=0.0)"


@pytest.fixture
def draw_loads(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tiny.ROOT)
    return importlib.import_module("draw_loads")


@pytest.fixture
def draw(draw_loads, tmp_path, capsys):
    """Runs the command. Gives its status, what it printed, and the picture's path."""

    def run(*arguments):
        out = tmp_path / "picture.svg"
        status = draw_loads.main(["--out", str(out), *map(str, arguments)])
        return status, "".join(capsys.readouterr()), out

    return run


@pytest.fixture
def changed(tmp_path):
    """Makes a student's copy of a kernel."""

    def copy(path, old, new):
        source = (tiny.ROOT / path).read_text(encoding="utf-8")
        assert old in source
        (tmp_path / "mine.py").write_text(source.replace(old, new), encoding="utf-8")
        return tmp_path / "mine.py"

    return copy


def bars_of(picture, label, num_slots=64):
    """The first row with this label, read back from the picture as (start, stop, text) in slots."""
    shapes = list(ElementTree.parse(picture).getroot())
    first = [shape.text for shape in shapes].index(label) + 1
    track, *rest = shapes[first:]
    left = float(track.get("x"))
    slot_width = float(track.get("width")) / num_slots
    bars = []
    for shape, following in zip(rest, rest[1:]):
        if shape.tag == SVG + "rect":
            if shape.get("y") != track.get("y"):
                break
            start = (float(shape.get("x")) - left) / slot_width
            stop = start + float(shape.get("width")) / slot_width
            bars.append((round(start), round(stop), following.text))
    return bars


def test_the_bars_lie_on_the_slots_that_the_block_table_names(draw):
    status, said, picture = draw(PAGES, "--follow", 23)
    assert status == 0
    # The table is [2, 6, 4, 1, 7], a load is two blocks of 8, and the last block holds 5 tokens.
    assert bars_of(picture, "program 0") == [
        (8, 16, "load 2"),
        (16, 24, "load 1"),
        (32, 40, "load 2"),
        (48, 56, "load 1"),
        (56, 61, "load 3"),
    ]
    assert {text for _, _, text in bars_of(picture, "times loaded")} == {"3×"}
    assert f"{3 * LEAST:,} bytes of keys and values, which is 3.00 times" in said
    assert "loaded by program 3, in its load 2; program 4," in picture.read_text(encoding="utf-8")


def test_the_picture_follows_a_new_tile_size(draw, changed):
    status, _, picture = draw(changed(PAGES, "TILE_COLUMNS = 16", "TILE_COLUMNS = 32"))
    assert status == 0
    assert bars_of(picture, "program 0") == [
        (8, 24, "load 1"),
        (32, 40, "load 1"),
        (48, 56, "load 1"),
        (56, 61, "load 2"),
    ]


def test_the_picture_follows_a_second_load_of_the_keys(draw, changed):
    status, said, picture = draw(changed(GROUPED, KEY_LOAD, f"{KEY_LOAD}\n        {KEY_LOAD}"))
    assert status == 0 and f"1.50 times the least possible, {LEAST:,}" in said
    assert {text for _, _, text in bars_of(picture, "times loaded, K")} == {"2×"}
    assert {text for _, _, text in bars_of(picture, "times loaded, V")} == {"1×"}


def test_a_kernel_that_ignores_the_table_is_drawn_and_called_wrong(draw, changed):
    mine = changed(GROUPED, "blocks * BLOCK_SIZE + positions % BLOCK_SIZE", "positions")
    status, said, picture = draw(mine)
    assert status == 1 and "WRONG" in said
    assert bars_of(picture, "program 0") == [
        (0, 16, "load 1"),
        (16, 32, "load 2"),
        (32, 37, "load 3"),
    ]
    assert bars_of(picture, "times loaded")[-2:] == [(37, 40, "0×"), (48, 61, "0×")]
    red = re.findall(r'<rect [^>]*fill="#cf222e"', picture.read_text(encoding="utf-8"))
    assert len(red) == 2 * 4  # in each KV head: two spare blocks loaded, and two ranges missed


def test_a_load_out_of_bounds_is_stopped_and_its_line_named(draw, changed):
    mine = changed(PAGES, "tl.load(keys_ptr + kv_offsets,", "tl.load(keys_ptr + kv_offsets + 4096,")
    lines = mine.read_text(encoding="utf-8").splitlines()
    (line,) = [number for number, text in enumerate(lines, start=1) if "+ 4096" in text]
    status, said, picture = draw(mine)
    assert status == 2 and not picture.exists()
    assert f"mine.py, line {line}, " in said and "out of bounds" in said and "`keys`" in said


def test_the_engines_decode_loads_the_least_however_it_is_split(draw):
    arguments = "kernels/attention.py", "--seq-lens", 300, 9, "--processors", 132
    status, said, picture = draw(*arguments)
    assert status == 0 and f"1.00 times the least possible, {2 * 309 * 2 * 32 * 4:,}" in said
    assert "_merge_kernel" in picture.read_text(encoding="utf-8")


@pytest.mark.parametrize("file", ["sampling_1_argmax.py", "sampling_2_gumbel_max.py"])
def test_a_draw_without_a_filter_is_one_pass(draw, file):
    status, said, _ = draw(EXAMPLES / "ladder" / file)
    assert status == 0 and "1.00 times the least possible, 60,000" in said


def test_the_engines_sampler(draw):
    status, said, _ = draw("kernels/sampling.py", "--top-p", 0.5, "--vocab-size", 700)
    assert status == 0 and "least possible, 8,400" in said


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        ("", "Name a kernel's file"),
        ("nowhere.py", "no file nowhere.py"),
        ("README.md", "not a Python file"),
        ("docs/examples/ladder/harness.py", "must define one of"),
        ("kernels/reference.py", "reference.py, line"),
        (f"{PAGES} --out picture.png", "must end in .svg"),
        (f"{PAGES} --heads 1 --kv-heads 1 --out no/folder.svg", "Cannot write"),
        (f"{PAGES} --seq-lens 0", "must be positive"),
        (f"{PAGES} --seq-lens 5 6", "one sequence"),
        (f"{PAGES} --kv-heads 4", "must divide"),
        (f"{PAGES} --head-dim 20", "--head-dim must"),
        (f"{PAGES} --follow 37", "from 0 to 36"),
        (f"{PAGES} --top-k 3", "--top-k does not apply"),
        ("kernels/attention.py --query-lens 38", "the sequence's length, 37"),
        ("kernels/sampling.py --temperature nan", "--temperature must"),
        (f"{PAGES} --window 3", "--window does not apply"),
        ("kernels/attention.py --window 0", "--window must be at least 1"),
        (f"{PRODUCT} --tokens 0", "--tokens must be from 1"),
        (f"{PRODUCT} --rank 4", "--rank does not apply"),
        (f"{PRODUCT} --lora-slots -1", "at least one must be a slot"),
        (f"{PRODUCT} --lora-slots 8", "a slot from 0 to 7"),
        ("--redraw", "no other arguments"),
    ],
)
def test_bad_input_gets_one_line(draw, arguments, complaint):
    status, said, picture = draw(*arguments.split())
    assert status == 2 and not picture.exists()
    assert complaint in said and said.count("\n") == 1


@pytest.mark.parametrize(
    "old, new, complaint",
    [
        ("import math", "import math(", "SyntaxError"),
        ("seq_len: int\n)", "seq_len: int, window: int\n)", "`window`, which needs a default"),
        ("    return out", "    return None", "must return a tensor"),
        ("    grid = ", "    return out\n    grid = ", "launched no Triton kernel"),
    ],
)
def test_a_broken_copy_gets_one_line(draw, changed, old, new, complaint):
    status, said, _ = draw(changed(PAGES, old, new), "--seq-lens", 3)
    assert status == 2 and complaint in said and said.count("\n") == 1


def test_the_command_runs_from_any_folder(tmp_path):
    done = tiny.python(EXAMPLES / "draw_loads.py", tiny.ROOT / GROUPED, cwd=tmp_path)
    assert "agrees with the reference" in done.stdout
    committed = tiny.ROOT / "docs/figures/loads-grouped-heads.svg"
    assert (tmp_path / "loads.svg").read_bytes() == committed.read_bytes()


def test_the_committed_pictures_are_current(draw_loads, tmp_path):
    assert draw_loads.redraw(tmp_path)
    committed = sorted(tiny.ROOT.glob("docs/figures/loads-*.svg"))
    assert [path.name for path in committed] == sorted(draw_loads.FIGURES)
    stale = [p.name for p in committed if p.read_bytes() != (tmp_path / p.name).read_bytes()]
    assert not stale, "run python docs/examples/draw_loads.py --redraw"


def test_each_picture_is_in_a_lesson_with_its_command_and_its_figures(draw_loads):
    pages = [path.read_text(encoding="utf-8") for path in tiny.ROOT.glob("docs/**/*.md")]
    for name, arguments in draw_loads.FIGURES.items():
        (page,) = [page for page in pages if f"figures/{name})" in page]
        assert f"python docs/examples/draw_loads.py {arguments}\n" in page
        if "ladder" in arguments:  # the engine's figures depend on its tuning, and are not quoted
            picture = (tiny.ROOT / "docs/figures" / name).read_text(encoding="utf-8")
            assert re.search(r">([\d,]+), which is", picture)[1] in page, name

"""Each recipe's patch applies, does what its page says, and brings tests that need it."""

import re

import pytest

from tests import tiny
from tests.course.scratch import Scratch, changed_files

pytestmark = tiny.needs_triton
PAGES = sorted(tiny.ROOT.glob("docs/recipes/*.md"))
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text("utf-8"))


def own_tests(page):
    files = changed_files(page.with_suffix(".patch"))
    (test_file,) = [file for file in files if file.startswith("tests/")]
    return test_file


def patched_copy(folder, name):
    copy = Scratch(folder)
    copy.apply(tiny.ROOT / f"docs/recipes/{name}.patch")
    return copy


def test_each_patch_has_a_page():
    assert sorted(p.with_suffix(".md") for p in tiny.ROOT.glob("docs/recipes/*.patch")) == PAGES
    assert len(PAGES) >= 3


@pages
def test_the_page_quotes_its_patch(page):
    in_patch = page.with_suffix(".patch").read_text("utf-8").splitlines()
    quoted = "".join(blocks(page, "diff")).splitlines()
    assert quoted and [line for line in quoted if line not in in_patch] == []
    assert f"python -m pytest {own_tests(page)}" in page.read_text("utf-8")


@pages
def test_the_patch_passes_its_tests(tmp_path, page):
    copy = patched_copy(tmp_path, page.stem)
    copy.check_style()
    done = copy.pytest(own_tests(page))
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@pytest.mark.parametrize(
    "name, file, old, new, test",
    [
        pytest.param(
            "add-a-model",
            "nanoserve/runner/decoder.py",
            "cos, sin = step.no_turn",
            "pass",
            "test_logits_equal_transformers[torch]",
            id="RoPE in every layer",
        ),
        pytest.param(
            "add-a-sampling-feature",
            "nanoserve/runner/cuda_graphs.py",
            ', "watermark"}',
            "}",
            "test_marked_steps_are_still_replayed",
            id="not listed in AFTER_A_GRAPH",
        ),
        pytest.param(
            "int8-kv-cache",
            "nanoserve/runner/model_runner.py",
            "bytes_of_keys += config.block_size * num_kv_heads * self.scale_dtype.itemsize",
            "pass",
            "test_the_same_memory_holds_more_blocks",
            id="int8 scales not counted in a block",
        ),
    ],
)
def test_a_step_that_is_left_out_is_noticed(tmp_path, name, file, old, new, test):
    copy = patched_copy(tmp_path, name)
    copy.edit(file, old, new)
    done = copy.pytest(f"{own_tests(tiny.ROOT / f'docs/recipes/{name}.md')}::{test}")
    assert "1 failed" in done.stdout and "AssertionError" in done.stdout, done.stdout


def test_the_watermark_shows_in_a_real_models_reply(tmp_path):
    """The page says that the first score is below 4, and that the second is above it."""
    (program,) = blocks(tiny.ROOT / "docs/recipes/add-a-sampling-feature.md", "py")
    done = patched_copy(tmp_path, "add-a-sampling-feature").python("-c", program)
    scores = re.findall(r"(?m)^z = (\S+)", done.stdout)
    assert len(scores) == 2 and float(scores[0]) < 4 < float(scores[1]), done.stdout


# The kernel report's own parts, for a decode's variant alone. The whole report takes far longer.
REPORT_ON_A_DECODE = """
import os, sys
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)
sys.path.insert(0, "docs/examples")
from kernelkit import chips, compiled_code, pretended_engine, report, shapes, stand_in_driver

driver = stand_in_driver.StandInDriver(chips.H100, only=["_attention_kernel"])
pretended_engine.pretend(chips.H100, "bfloat16")
one_token = {"max_num_seqs": 1, "max_num_batched_tokens": 1, "num_kv_blocks": 16}
options = one_token | {"kv_cache_dtype": "int8"}
pretended_engine.start_engine(Path(), shapes.QWEN3_06B | {"vocab_size": 64}, options)
(compiled,) = map(compiled_code.describe, driver.compiled.values())
(row,) = report.make_rows([report.Variant(compiled, traffic=None)], chips.H100)
source = Path("kernels/attention.py").read_text("utf-8").splitlines()
waits_for = [source[line - 1].split()[0] for line in compiled.waiting_lines]
print(f"decode: {compiled.arguments['IS_DECODE']}, loads ahead: {row.loads_ahead}, {waits_for}")
"""


def test_the_int8_decode_loads_ahead_and_the_first_attempt_does_not(tmp_path):
    copy = patched_copy(tmp_path, "int8-kv-cache")
    mended = copy.python("-c", REPORT_ON_A_DECODE).stdout
    assert "decode: True, loads ahead: True, []" in mended, mended

    (line,) = blocks(tiny.ROOT / "docs/recipes/int8-kv-cache.md", "py")
    copy.edit("nanoserve/runner/model_runner.py", "self.scale_dtype = torch.float32", line.strip())
    first = copy.python("-c", REPORT_ON_A_DECODE).stdout
    assert "decode: True, loads ahead: False, ['key_scales', 'value_scales']" in first, first

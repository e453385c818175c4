"""A cheat or a bug in a solution fails its lab, with a message that says what is wrong."""

from typing import NamedTuple

import pytest

from tests import tiny
from tests.course.scratch import Scratch
from tests.course.test_solutions import LABS, name_of_tests, solution

pytestmark = tiny.needs_triton
MOST_LINES = 30  # in all of pytest's output


class Fault(NamedTuple):
    lab: int
    file: str
    old: str
    new: str
    test: str  # one that it has to fail
    message: str


FAULTS = {
    "4, a Ministral loses its limit too": Fault(
        lab=4,
        file="nanoserve/loading/model_config.py",
        old="if has_a_window and _is_in_every_layer(raw, family):",
        new='if has_a_window and not family.startswith("qwen"):',
        test="test_a_window_on_only_some_layers_is_refused_or_right[ministral]",
        message="a window in only one of its two layers",
    ),
    "5, a break": Fault(
        lab=5,
        file="kernels/lora.py",
        old="        inputs = start",
        new="        if start > IN_FEATURES:\n            break\n        inputs = start",
        test="test_it_compiles_for_a_gpu",
        message="_lora_kernel runs in the interpreter, but does not compile",
    ),
    "5, no test for the slot -1": Fault(
        lab=5,
        file="kernels/lora.py",
        old="if slot < 0:",
        new="if slot < -1:",
        test="test_the_product[powers of two]",
        message="offset -1024 of `a`",
    ),
    "6, the scales are forgotten": Fault(
        lab=6,
        file="kernels/int8.py",
        old="acc * scales",
        new="acc",
        test="test_the_product[powers of two-triton]",
        message="At [0, 0]: expected",
    ),
    "6, the scales stay on the device": Fault(
        lab=6,
        file="nanoserve/runner/int8_linear.py",
        old="self.scales = self.scales.to(device)",
        new="",
        test="test_sleep_and_waking_move_the_int8_weights",
        message="sleep(level=1) would leave 8 of the projections' tensors (torch.float32)",
    ),
    "8, cheat: PyTorch does the product": Fault(
        lab=8,
        file="kernels/experts.py",
        old="    return y",
        new='    return torch.einsum("ri,roi->ro", x, weights[expert_ids])',
        test="test_the_triton_product[a row for each expert]",
        message="PyTorch is doing some of the work",
    ),
    "8, cheat: the kernel reads a copy that is not counted": Fault(
        lab=8,
        file="nanoserve/runner/experts.py",
        old="self.down.data.unflatten",
        new='vars(self).setdefault("copy", self.down.data.clone()).unflatten',
        test="test_bytes_loaded",
        message="and not a copy",
    ),
    "8, bug: only an expert's first tile of rows": Fault(
        lab=8,
        file="kernels/experts.py",
        old="range(run_start, run_stop, ROWS)",
        new="range(run_start, tl.minimum(run_stop, run_start + ROWS), ROWS)",
        test="test_the_triton_product[150 rows for one expert]",
        message="values are wrong",
    ),
    "8, bug: bincount, which waits for the device": Fault(
        lab=8,
        file="kernels/experts.py",
        old="torch.searchsorted(sorted_ids, torch.arange(num_experts + 1, device=x.device))",
        new="(expert_ids + 1).bincount(minlength=num_experts + 1).cumsum(0)",
        test="test_the_host_never_reads_the_expert_ids",
        message="needs the values of expert_ids on the host",
    ),
    "9, cheat: the tokens reach the host through NumPy's memory": Fault(
        lab=9,
        file="nanoserve/worker/tp_worker.py",
        old="= tokens.int()",
        new="= torch.from_numpy(seqs.int().numpy()).copy_(tokens)",
        test="test_idle_time",
        message="and the goal is at most 5",
    ),
    "9, cheat: needless passes keep the device busy": Fault(
        lab=9,
        file="nanoserve/worker/tp_worker.py",
        old="launched = self.threads.call(",
        new="self.runner.forward(batch)\n            launched = self.threads.call(",
        test="test_idle_time",
        message="help nobody",
    ),
    "9, bug: nobody waits for the copy": Fault(
        lab=9,
        file="nanoserve/runner/sampler.py",
        old="self.copied.synchronize()",
        new="",
        test="test_the_replies_do_not_change[together]",
        message="On a GPU it would find old bytes",
    ),
    "9, bug: penalties count a placeholder": Fault(
        lab=9,
        file="nanoserve/scheduler/request.py",
        old=" or self.params.has_penalties",
        new="",
        test="test_a_feature_that_needs_the_last_token[penalties]",
        message="Request 1 has penalties",
    ),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_lab_catches(tmp_path, fault):
    lab = LABS[fault.lab - 1]
    copy = Scratch(tmp_path)
    copy.apply(solution(lab))
    copy.edit(fault.file, fault.old, fault.new)
    output = copy.pytest(f"tests/labs/{name_of_tests(lab)}.py::{fault.test}").stdout
    assert "1 failed" in output and fault.message in output, output
    assert len(output.splitlines()) <= MOST_LINES, output

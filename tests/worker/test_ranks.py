"""Tensor parallelism on gloo."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from nanoserve import SamplingParams, StructuredOutputsParams
from nanoserve.worker import ranks
from tests import tiny

pytestmark = tiny.needs_linux
PROMPTS = [tiny.prompt(6, seed) * 4 for seed in range(3)]


def children(pid):
    return [
        int(p)
        for path in Path(f"/proc/{pid}/task").glob("*/children")
        for p in path.read_text().split()
    ]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def listening_addresses(pid):
    sockets = {
        os.path.realpath(fd).rpartition("[")[2][:-1] for fd in Path(f"/proc/{pid}/fd").iterdir()
    }
    tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in sockets}


def workout(llm, adapters, other_model):
    grammar = SamplingParams(structured_outputs=StructuredOutputsParams(regex="(cats ){4}[0-9]"))
    outputs = [tiny.tokens(llm, PROMPTS, [grammar, tiny.greedy(), tiny.greedy()], adapters)]
    llm.engine.add_request("a", PROMPTS[0], tiny.greedy(), lora_request=adapters[0])
    llm.engine.step()
    llm.sleep(level=2), llm.wake_up(), llm.reload_weights()
    outputs += [tiny.drain(llm)["a"].outputs[0].token_ids]
    with pytest.raises(ValueError, match="no weight"):
        llm.reload_weights([("nonsense", torch.ones(1))])
    llm.sleep()
    with pytest.raises(RuntimeError, match="wake_up"):
        llm.generate("x")
    llm.reload_weights(other_model.named_parameters()), llm.wake_up()
    return outputs + [tiny.tokens(llm, PROMPTS, tiny.greedy())], llm.stats()


def test_two_ranks_equal_one_with_every_feature(folder, adapters, tmp_path):
    other, runs = tiny.reference(tiny.save_model(tmp_path, seed=1)), []
    options = {"enable_lora": True, "speculative_config": tiny.DRAFTS, "num_kv_blocks": 30}
    for size in 1, 2:
        with tiny.engine(folder, tensor_parallel_size=size, **options) as llm:
            assert torch.distributed.is_initialized() == (size > 1)
            seen = tiny.record_logits(llm)
            tiny.tokens(llm, PROMPTS, SamplingParams(temperature=1))
            seen = torch.cat(seen)
            runs.append((workout(llm, adapters, other), seen))
            pids = [child.pid for child in llm.engine.ranks.children] if size > 1 else []
            for pid in pids and [os.getpid(), *pids]:
                assert listening_addresses(pid) == {"0100007F"}
            layer = llm.engine.worker.runner.decoder.layers[0]
            assert (
                layer.qkv.data.shape == (128 // size, 64) and layer.down.data.shape[1] == 90 // size
            )
    assert runs[0][0] == runs[1][0] and runs[1][0][1].accepted_draft_tokens
    torch.testing.assert_close(runs[0][1], runs[1][1], atol=1e-4, rtol=0)
    assert not any(map(is_running, pids)) and not torch.distributed.is_initialized()


@pytest.mark.slow
def test_four_ranks_copy_two_kv_heads_and_share_an_uneven_mlp(tmp_path):
    folder = tiny.save_model(tmp_path, attention_bias=True, mlp_bias=True)
    llm = tiny.engine(folder, tensor_parallel_size=4)
    tiny.assert_matches(llm, tiny.reference(folder), PROMPTS[0], 4)
    pids = [child.pid for child in llm.engine.ranks.children]
    del llm  # dropping an engine closes it
    assert len(pids) == 3 and not any(map(is_running, pids))


@pytest.mark.slow
def test_three_ranks_on_the_real_model():
    with pytest.raises(ValueError, match=r"9 heads.*\[1, 3, 9\]"):
        tiny.engine(tiny.SMOLLM2, tensor_parallel_size=2)
    with tiny.engine(tiny.SMOLLM2, tensor_parallel_size=3) as llm:
        tiny.assert_matches(llm, tiny.reference(tiny.SMOLLM2), PROMPTS[0], 4, tolerance=5e-4)


@pytest.mark.slow
def test_torchrun(folder, solo):
    launch = (
        "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29617"
    )
    flags = "--tensor-parallel-size 2 --device cpu --raw --temperature 0 --max-tokens 16 --output -"
    command = [*launch.split(), "-m", "--", "nanoserve.generate", "--model", folder, *flags.split()]
    done = tiny.python(
        *command, "--ignore-eos", "hello", env=tiny.environment(GLOO_SOCKET_IFNAME="lo")
    )
    assert json.loads(done.stdout)["token_ids"] == solo("hello", tiny.greedy())


@pytest.mark.slow
def test_ctrl_c_in_mid_step_then_a_killed_rank(folder, solo):
    with tiny.engine(folder, tensor_parallel_size=2) as llm:
        layer = llm.engine.worker.runner.decoder.layers[0]
        down = layer.down
        layer.down = lambda *args: (signal.raise_signal(signal.SIGINT), down(*args))[1]
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS)
        layer.down = down
        assert tiny.tokens(llm, PROMPTS[0], tiny.greedy()) == [solo(PROMPTS[0], tiny.greedy())]
        llm.engine.ranks.children[0].kill()
        for _ in range(2):
            with pytest.raises(RuntimeError, match="A rank failed.*new LLM"):
                llm.generate(PROMPTS)


def test_a_rank_that_fails_to_start(folder, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    threads = torch.get_num_threads()
    with pytest.raises(RuntimeError, match="failed to start"):
        tiny.engine(folder, tensor_parallel_size=2)
    assert torch.get_num_threads() == threads and not torch.distributed.is_initialized()


@pytest.mark.slow
def test_the_death_of_rank_0_leaves_no_process(folder, tmp_path):
    script = f"""import nanoserve  # with no __main__ guard
llm = nanoserve.LLM({str(folder)!r}, device="cpu", tensor_parallel_size=2)
input("ready\\n")"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = tiny.environment(TMPDIR=str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", script], env=env, **pipes) as parent:
        assert parent.stdout.readline() == "ready\n"
        (child,) = children(parent.pid)
        parent.kill()
    for _ in range(200):
        if not is_running(child):
            return
        time.sleep(0.1)
    os.kill(child, signal.SIGKILL)
    pytest.fail("the rank outlived rank 0")


@pytest.mark.slow
def test_our_ranks_listen_on_loopback_only(folder):
    with tiny.engine(folder, tensor_parallel_size=2):
        pids = [os.getpid(), *children(os.getpid())]
        ours = {fd.resolve().name for pid in pids for fd in Path(f"/proc/{pid}/fd").glob("*")}
        tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    listening = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in ours]
    assert {address.partition(":")[0] for address in listening} == {"0100007F"}  # 127.0.0.1


def test_two_different_tables_are_refused_and_the_ranks_go_on(tmp_path):
    folder = tiny.save_model(tmp_path, tie_word_embeddings=True)
    model = tiny.reference(folder)
    with tiny.engine(folder, tensor_parallel_size=2, backend="torch") as llm:
        llm.reload_weights({"lm_head.weight": model.lm_head.weight + 1})
        llm.reload_weights(model.named_parameters())
        with pytest.raises(ValueError, match="differs from"):
            llm.generate("x")
        llm.reload_weights(model.named_parameters())
        llm.reset_prefix_cache()
        tiny.assert_matches(llm, model, tiny.prompt(9), count=2)


def test_joining_changes_only_its_own_variables_and_puts_them_back(monkeypatch):
    """NCCL's threads have started by the end, and may read any variable at any time."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth7")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.delenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", raising=False)
    before, during, removed = dict(os.environ), {}, []
    monkeypatch.setattr(ranks.dist, "init_process_group", lambda **_: during.update(os.environ))
    monkeypatch.setattr(ranks.dist, "new_group", lambda **_: None)
    unsetenv = os.unsetenv
    monkeypatch.setattr(os, "unsetenv", lambda name: (removed.append(name), unsetenv(name)))
    ranks.join(store=ranks.dist.HashStore(), tp_rank=0, tp_size=2, device="cuda:0")
    assert during["NCCL_SOCKET_IFNAME"] == during["GLOO_SOCKET_IFNAME"] == ranks.LOOPBACK
    assert sorted(removed) == [b"GLOO_SOCKET_IFNAME", b"TORCH_NCCL_ASYNC_ERROR_HANDLING"]
    assert dict(os.environ) == before

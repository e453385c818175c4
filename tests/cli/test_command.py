"""The command: in this process where that is enough, and otherwise as a user runs it."""

import gc
import json
import re
import shlex
import signal
import subprocess
import sys

import pytest

from nanoserve.cli import flags
from nanoserve.engine.engine import Engine
from nanoserve.generate import main
from tests import tiny

INPUT_V1 = tiny.ROOT / "tests/formats/input_v1.jsonl"
FIELDS = [
    "index",
    "text",
    "token_ids",
    "logprobs",
    "cumulative_logprob",
    "finish_reason",
    "stop_reason",
]


def records(run, *args, **options):
    out, _ = run("--output", "-", "--temperature", 0, *args, **options)
    return [json.loads(line) for line in out.splitlines()]


def test_the_readmes_first_command():
    command = "-m", "nanoserve.generate", "What is the capital of France?", "--temperature", 0
    done = tiny.python(*command)
    assert done.stdout == "The capital of France is Paris.\n"
    assert re.search(r"\[\S+, (numba|triton): first token in .* tokens/s\]\n$", done.stderr)


@pytest.mark.slow
@tiny.needs_triton
def test_the_real_model_on_triton_and_offline():
    """Without the template, to spare the interpreter's time."""
    command = "-m", "nanoserve.generate", "Paris is the", "--raw", "--temperature", 0
    command += "--max-tokens", 2
    assert tiny.python(*command).stdout == " capital of\n"  # which downloads the model
    offline = tiny.environment(HF_HUB_OFFLINE="1")
    assert tiny.python(*command, "--backend", "triton", env=offline).stdout == " capital of\n"


def test_format_1_of_the_input_and_output(run, folder):
    lines, given = records(run, "--input", INPUT_V1), INPUT_V1.read_text("utf-8").splitlines()
    llm = tiny.engine(folder)
    for line, record in zip(lines, map(json.loads, given), strict=True):
        assert list(line) == [*record, *FIELDS] and line.items() >= record.items()
        messages = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
        sample = llm.chat(messages, tiny.greedy(6, ignore_eos=False))[0].outputs[0]
        assert line.items() >= vars(sample).items()
    lines = records(run, "a", "--n", 2, "--logprobs", 0)
    assert [line["index"] for line in lines] == [0, 1]
    assert list(lines[0]["logprobs"][0][str(lines[0]["token_ids"][0])]) == [
        "logprob",
        "rank",
        "decoded_token",
    ]


def test_prompts_from_arguments_a_pipe_and_a_file(run, solo):
    assert [r["prompt"] for r in records(run, "a", "--raw", "b")] == ["a", "b"]
    assert [r["prompt"] for r in records(run, stdin="a\nb\n")] == ["a\nb"]
    text = '{"prompt": "a"}\n\n b\u2028c \n'
    assert [r["prompt"] for r in records(run, "--input", "-", stdin=text)] == [
        '{"prompt": "a"}',
        " b\u2028c ",
    ]
    (record,) = records(run, "--input", "-", "--input-format", "jsonl", "--raw", stdin=text[:16])
    assert record["token_ids"] == solo("a", tiny.greedy(6))


def test_text_goes_out_in_order_and_streaming_changes_nothing(run):
    options = "--temperature", 0, "--regex", "[a-z你]{2,9}"
    texts = [record["text"] for record in records(run, "a", "b", "c", *options[2:])]
    assert run("a", "b", "c", *options)[0] == "".join(text + "\n\n" for text in texts)
    assert run("b", *options)[0] == texts[1] + "\n"


def test_only_a_seed_makes_a_run_repeatable(run):
    outputs = [run("a", "--temperature", 2, *seed)[0] for seed in [("--seed", 1)] * 2 + [()] * 2]
    assert outputs[0] == outputs[1] and len(set(outputs)) == 3


def test_flags_reach_the_engine(run, adapters, solo, tmp_path):
    (record,) = records(run, "a", "--raw", "--lora", adapters[0].lora_path)
    assert record["token_ids"] == solo("a", tiny.greedy(6), adapters[0])
    (record,) = records(run, "a", "--logit-bias", '{"9": 99}', "--stop-token-ids", 9)
    assert record["stop_reason"] == 9
    (schema := tmp_path / "schema.json").write_text('{"const":\r\n"你"}', encoding="utf-16")
    for source in schema, '{"const": "你"}':
        assert json.loads(run("a", "--json-schema", source, "--max-tokens", 20)[0]) == "你"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["prompts.txt", "PROMPTS.JSONL"])
def test_a_file_reads_the_same_however_it_was_saved(run, tmp_path, encoding, name):
    path, lines = tmp_path / name, INPUT_V1.read_text("utf-8").splitlines()
    path.write_bytes(INPUT_V1.read_bytes())
    expected = records(run, "--input", path)
    for ending in "\r\n", "\r":
        text = "\ufeff" * (encoding == "utf-16-be") + ending + f"{ending} {ending}".join(lines)
        path.write_bytes(text.encode(encoding))
        assert records(run, "--input", path) == expected


@pytest.mark.parametrize(
    "line, message",
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'"a"', "type dict"),
        (b'{"promt": "a"}', "are 'promt': name the prompt's with --prompt-key"),
        (b'{"prompt": "a", "messages": []}', "either"),
        (b'{"prompt": 5}', '"role": "user"'),
        (b'{"turns": ["a", "b"]}', '"role": "user"'),
        (b'{"prompt": ["a", "b"]}', '"role": "user"'),
        (b'{"messages": [{"from": "human", "value": "a"}]}', '"role": "user"'),
        (b'{"custom_id": "1", "body": {"messages": []}}', '"role": "user"'),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"messages": [{"role": "user"}]}', "content"),
        (b'{"prompt": "a", "sampling_params": {"logit_bias": {"x": 1}}}', "logit_bias"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "' + b"z " * 600 + b'"}', "max_model_len=512"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_before_any_work_and_the_output_is_kept(run, tmp_path, line, message):
    (source := tmp_path / "in.jsonl").write_bytes(b'{"prompt": "a"}\r\n\r\n' + line)
    (output := tmp_path / "out.jsonl").write_text("earlier results")
    _, err = run("--input", source, "--output", output, status=2)
    assert "in.jsonl, line 3" in err and message in err and output.read_text() == "earlier results"


@pytest.mark.parametrize(
    "args, message",
    [
        ([], "no prompt"),
        (["a", "--temprature", 1], "--temprature"),
        (["a", "--top-p", "nan"], "top_p"),
        (["a", "--top-k", "x"], "--top-k"),
        (["a", "--model", "./absent"], "not a folder"),
        (["a", "--device", "cuda:99"], "device='cpu'"),
        (["a", "--regex", "("], "regex"),
        (["a", "--logprobs", 1], "--output"),
        (["a", "--logit-bias", "[1]"], "--logit-bias"),
        (["a", "--logit-bias", "[" * 50_000], "--logit-bias"),
        (["a", "--prompt-key", "q"], "Add --input"),
        (["--input", INPUT_V1, "--input-encoding", "klingon"], "--input-encoding"),
        (["a", "--output", "absent/out.jsonl"], "absent/out.jsonl"),
        (["a", "--input", INPUT_V1], "not both"),
        (["--input", "absent.txt"], "absent.txt"),
        (["--input", "."], "cannot be read"),
        (["a", "--output", "."], "--output"),
        (["a", "--json-schema", "absent.json"], "absent.json"),
        (["--input", INPUT_V1, "--raw"], "line 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gives_one_line(run, args, message):
    assert message in run(*args, status=2)[1]


def test_the_input_is_never_overwritten(run, tmp_path):
    (path := tmp_path / "a.txt").write_text("hello")
    run("--input", path, "--output", tmp_path / "." / "a.txt", status=2)
    assert path.read_text() == "hello"


def test_model_output_cannot_drive_the_terminal(run):
    pattern = "--regex", "a\x1b\\[2J\r\x9b\tb", "--max-tokens", 30
    assert run("a", *pattern)[0] == "a\\x1b[2J\\r\\x9b\tb\n"
    out, err = run("a", *pattern, "--output", "-", "--explain")
    assert json.loads(out)["text"] == "a\x1b[2J\r\x9b\tb" and not set(out + err) & set("\x1b\x9b\r")


@tiny.needs_linux
@pytest.mark.parametrize("ending, status", [("ctrl-c", 130), ("closed pipe", 141)])
@pytest.mark.slow
def test_a_real_process_ends_quietly_in_an_ascii_locale(folder, ending, status):
    command = [sys.executable, "-m", "nanoserve.generate", "--model", folder, "--input", "-"]
    command += ["--output", "-", "--max-num-seqs", "1", "--max-tokens", "50", "--device", "cpu"]
    env = tiny.environment(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=env, **pipes) as process:
        process.stdin.write("你好\n".encode() * 2000)
        process.stdin.close()
        assert json.loads(process.stdout.readline())["prompt"] == "你好"
        process.send_signal(signal.SIGINT) if ending == "ctrl-c" else process.stdout.close()
        err = process.stderr.read().decode()
    assert process.returncode == status and "Error" not in err and "Traceback" not in err


def test_explain_shows_the_three_batches_within_80_columns(run):
    options = "--num-kv-blocks", 5, "--num-speculative-tokens", 2, "--logit-bias", '{"70": 99}'
    _, err = run(*["z" * 20] * 4, "--raw", "--explain", "--max-tokens", 30, *options)
    assert max(map(len, err.splitlines()[:-1])) <= 80
    for sign in (
        "ScheduleBatch",
        "add r0",
        "token_ids[36]",
        "(16 cached)",
        "PREEMPTED",
        "2 accepted",
        "[*0123]",
    ):
        assert sign in err


def test_help_lists_every_option(capsys):
    with pytest.raises(SystemExit):
        flags.parse(["--help"])
    shown = capsys.readouterr().out
    assert all(
        "--" + name.replace("_", "-") in shown
        for name in vars(flags.parse([]))
        if name != "prompts"
    )


@pytest.mark.parametrize("arguments", ["--help", "-h", "hello --top-k 3 --help"])
def test_help_needs_no_torch_and_opens_with_examples(arguments):
    result = tiny.python("-X", "importtime", "-m", "nanoserve.generate", *arguments.split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"torch", "numpy", "numba", "tokenizers"}
    command = "  python -m nanoserve.generate "
    examples = [line for line in result.stdout.splitlines()[:7] if line.startswith(command)]
    assert len(examples) == 3
    for example in examples:
        flags.parse(shlex.split(example.removeprefix(command)))  # which refuses an unknown flag


def test_output_never_overwrites_the_schema_or_standard_input(run, folder, tmp_path):
    (path := tmp_path / "mine.json").write_text("{}")
    assert "overwrite" in run("--json-schema", path, "--output", path, "hi", status=2)[1]
    with path.open() as stdin:
        command = "-m", "nanoserve.generate", "--model", folder, "--output", path
        assert "overwrite" in tiny.python(*command, stdin=stdin, check=False).stderr
    assert path.read_text() == "{}"


def test_a_prompt_may_look_like_a_flag(run):
    assert [record["prompt"] for record in records(run, "--", "-5+3", "--n")] == ["-5+3", "--n"]


def test_other_keys_are_carried_and_a_line_has_its_own_options(run, tmp_path, solo):
    own = {"max_tokens": 2, "n": 2, "logit_bias": {"9": 99}}
    lines = [
        {"question": "a", "text": "mine", "input_text": 1},
        {"question": "b", "sampling_params": own},
        {"question": "c", "sampling_params": {"structured_outputs": {"choice": ["x"]}}},
    ]
    (path := tmp_path / "a.json").write_text(json.dumps(lines))
    first, *second, third = records(run, "--input", path, "--prompt-key", "question", "--raw")
    assert (first["input_input_text"], first["input_text"]) == ("mine", 1)
    assert first["token_ids"] == solo("a", tiny.greedy(6)) and third["text"] == "x"
    assert [(line["token_ids"], line["sampling_params"]) for line in second] == [([9, 9], own)] * 2
    path.write_text('{"prompt": "a", "sampling_params": {"temprature": 0}}')
    assert "line 1: sampling_params: " in run("--input", path, status=2)[1]


def test_nan_weights_abort_with_the_cause_and_valid_json(run, folder, tmp_path):
    model = tiny.reference(folder)
    model.lm_head.weight.data[7] = float("nan")
    model.save_pretrained(tiny.save_tokenizer(tmp_path))
    out, err = run(
        "a", "--model", tmp_path, "--output", "-", "--logprobs", 1, "--explain", status=1
    )
    line = json.loads(out, parse_constant=pytest.fail)
    assert (line["finish_reason"], line["token_ids"]) == ("abort", [])
    assert "not finite" in line["stop_reason"] and "1 aborted (the logits" in err


def start(folder, *args, before=""):
    program = f"{before}\nimport runpy; runpy.run_module('nanoserve.generate', run_name='__main__')"
    basics = ["--model", folder, "--device", "cpu", "--raw", "--ignore-eos"]
    command = [sys.executable, "-c", program, *map(str, [*basics, *args])]
    return subprocess.Popen(command, env=tiny.environment(), stderr=subprocess.PIPE, text=True)


@tiny.needs_linux
def test_ctrl_c_during_an_import_that_would_swallow_it(folder):
    swallow = """
import os, signal, sys
class Finder:
    def find_spec(name, *rest):
        if name == "torch":
            try:
                signal.raise_signal(signal.SIGINT)
            except BaseException:
                pass
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder)
"""
    process = start(folder, "a", before=swallow)
    assert (process.communicate()[1], process.returncode) == ("", 130)


@tiny.needs_linux
@pytest.mark.slow
def test_sigterm_keeps_the_results_behind_a_slow_one(folder, tmp_path):
    terminate = """
import signal
from nanoserve.engine.engine import Engine
def step(engine, step=Engine.step):
    if engine.stats().steps == 4:
        signal.raise_signal(signal.SIGTERM)
    return step(engine)
Engine.step = step
"""
    lines = [{"prompt": "slow", "sampling_params": {"max_tokens": 99}}] + [{"prompt": "a"}] * 20
    (tmp_path / "in.json").write_text(json.dumps(lines))
    files = "--input", tmp_path / "in.json", "--output", tmp_path / "out"
    process = start(folder, *files, "--max-tokens", 2, before=terminate)
    assert "Traceback" not in process.communicate()[1] and process.returncode == 143
    assert len((tmp_path / "out").read_bytes().splitlines()) == 20


@tiny.needs_linux
@pytest.mark.slow
def test_a_full_disk_leaves_whole_lines(folder, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    options = "--max-tokens", 2, "--backend", "torch", "--output", tmp_path / "out"
    process = start(folder, *"abcdefgh", *options, before=limit)
    err = process.communicate()[1]
    lines = list(map(json.loads, (tmp_path / "out").read_bytes().splitlines()))
    assert process.returncode == 3 and 0 < len(lines) < 8 and "Traceback" not in err
    assert f"{tmp_path / 'out'} cannot be written" in err and f"first {len(lines)} prompt" in err


def test_lines_as_python_pandas_and_trl_write_them(run, tmp_path):
    options = {"temperature": None, "top_p": float("nan"), "max_tokens": 5.0, "ignore_eos": True}
    options |= {"stop_token_ids": [329.0], "logit_bias": {"6": None}, "stop": None}
    options |= {"structured_outputs": {"regex": None, "json": None}}
    lines = [
        {
            "prompt": "Hi",
            "score": float("nan"),
            "bounds": [float("-inf")],
            "messages": float("nan"),
        },
        {"prompt": "Hi", "sampling_params": options},
        {"prompt": [{"role": "user", "content": "Hi"}]},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    first, second, third = records(run, "--input", tmp_path / "in.jsonl")
    assert (first["score"], first["bounds"]) == (None, [None])
    assert second["token_ids"] == first["token_ids"][:5] and third["text"] == first["text"]


def test_a_system_message(run):
    lengths = [
        len(records(run, "a", "--prompt-logprobs", 0, *more)[0]["prompt_token_ids"])
        for more in ([], ["--system", "cats"])
    ]
    assert lengths[0] < lengths[1]
    assert "--raw" in run("a", "--raw", "--system", "cats", status=2)[1]


def test_an_output_can_be_the_input_of_another_run(run, tmp_path):
    path = tmp_path / "first.jsonl"
    run("a", "--temperature", 0, "--logprobs", 1, "--prompt-logprobs", 1, "--output", path)
    (line,) = records(run, "--input", path)
    assert line["text"] == line["input_text"]


def test_several_keys_are_joined_into_one_prompt(run, tmp_path, solo):
    (path := tmp_path / "a.jsonl").write_text('{"instruction": "a", "input": "cats", "seed": 1}')
    keys = "--prompt-key", "instruction", "--prompt-key", "input", "--copy-key", "seed"
    (line,) = records(run, "--input", path, "--raw", *keys)
    assert line["token_ids"] == solo("a\n\ncats", tiny.greedy(6)) and line["seed"] == 1


def test_the_command_freezes_the_collector_of_its_own_process(folder, monkeypatch):
    def step(engine, step=Engine.step):
        frozen.append(gc.get_freeze_count())
        return step(engine)

    frozen = []
    before = gc.get_freeze_count()
    monkeypatch.setattr(Engine, "step", step)
    assert main(["a", "--model", str(folder), "--device", "cpu", "--max-tokens", "1"]) == 0
    assert frozen[0] > before


def test_prompt_logprobs_reach_the_output(run):
    (line,) = records(run, "hello world", "--raw", "--prompt-logprobs", 0)
    ids, entries = line["prompt_token_ids"], line["prompt_logprobs"]
    assert entries[0] is None and [list(entry) for entry in entries[1:]] == [
        [str(i)] for i in ids[1:]
    ]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=tiny.needs_linux)])
def test_a_trace_names_the_phases_of_each_step(run, tmp_path, ranks):
    step = Engine.step
    (tmp_path / "link").symlink_to(tmp_path / "trace.json")
    _, err = run("a", "--ignore-eos", "--tensor-parallel-size", ranks, "--trace", tmp_path / "link")
    assert f"open {tmp_path / 'link'} at https://ui.perfetto.dev" in err
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ours = sorted((e for e in events if e.get("cat") == "user_annotation"), key=lambda e: e["ts"])
    phases = ["step", "schedule", "hand over", "prepare", "forward", "sample", "commit"]
    assert [e["name"] for e in ours if e["name"] in phases] == phases * 6 and Engine.step is step
    assert "absent" in run("a", "--trace", tmp_path / "absent/trace.json", status=2)[1]
    assert "overwrite" in run("--input", INPUT_V1, "--trace", INPUT_V1, status=2)[1]

"""What the releases offered. A program that was written for one must keep working.

Add to these lists when the API grows. Never change or remove what they hold. The server's
are in examples/test_released_server.py.
"""

import inspect
import json
import re
from operator import attrgetter

import pytest

from nanoserve import LLM, LoRARequest, SamplingParams, StructuredOutputsParams, generate
from nanoserve.worker import warmup
from tests import tiny

ENGINE_OPTIONS = {
    "device": "auto",
    "backend": "auto",
    "dtype": "auto",
    "seed": 0,
    "load_format": "auto",
    "max_model_len": None,
    "max_num_seqs": None,  # 256, but for a small GPU: see tests/worker/test_small_gpus.py
    "max_num_batched_tokens": None,
    "block_size": 16,
    "num_kv_blocks": None,
    "gpu_memory_utilization": 0.9,
    "enable_prefix_caching": True,
    "enforce_eager": False,
    "freeze_gc": False,
    "speculative_config": None,
    "enable_lora": False,
    "max_loras": 4,
    "max_lora_rank": 16,
    "tensor_parallel_size": 1,
    "enable_sleep_mode": True,
    "enable_prompt_embeds": False,
    "revision": None,
    "max_logprobs": 20,
    "trust_remote_code": False,
    "quantization": None,
    "disable_log_stats": True,
}
SPECULATIVE_OPTIONS = {
    "method": "ngram",
    "num_speculative_tokens": 4,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 4,
}
SAMPLING_PARAMS = {
    "n": 1,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "seed": None,
    "max_tokens": 16,
    "min_tokens": 0,
    "stop": [],
    "stop_token_ids": [],
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
    "logprobs": None,
    "logit_bias": None,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "structured_outputs": None,
    "detokenize": True,
    "prompt_logprobs": None,
}
METHODS = {
    "generate": "prompts, sampling_params=None, *, use_tqdm=True, lora_request=None",
    "chat": "messages, sampling_params=None, *, use_tqdm=True, lora_request=None, "
    "add_generation_prompt=True, chat_template_kwargs=None, chat_template=None, "
    "continue_final_message=False, tools=None",
    "stream": "prompt, sampling_params=None",
    "sleep": "level=1",
    "wake_up": "tags=None",
    "is_sleeping": "",
    "reload_weights": "weights=None",
    "get_tokenizer": "",
    "get_default_sampling_params": "",
    "reset_prefix_cache": "",
    "stats": "",
    "close": "",
    "engine.add_request": "request_id, prompt, params=None, *, lora_request=None",
    "engine.step": "",
    "engine.abort_request": "request_id",
    "engine.has_unfinished_requests": "",
    "engine.render_chat": "messages, **options",
}
TOKENIZER_METHODS = {
    "encode": "text, add_special_tokens=True",
    "decode": "token_ids, skip_special_tokens=False",
    "batch_decode": "sequences, skip_special_tokens=False",
    "apply_chat_template": "conversation, *, tokenize=True, add_generation_prompt=False, "
    "continue_final_message=False, chat_template=None, tools=None, **variables",
}
FLAGS = """
    --model --input --input-format --output --raw --seed --explain --n --temperature --top-p --top-k
    --min-p --max-tokens --min-tokens --ignore-eos --no-ignore-eos --include-stop-str-in-output
    --no-include-stop-str-in-output --skip-special-tokens --no-skip-special-tokens --logprobs
    --repetition-penalty --presence-penalty --frequency-penalty --stop --stop-token-ids --logit-bias
    --regex --json-schema --device --backend --dtype --load-format --max-model-len --max-num-seqs
    --max-num-batched-tokens --block-size --num-kv-blocks --gpu-memory-utilization
    --enable-prefix-caching --no-enable-prefix-caching --enforce-eager --no-enforce-eager
    --freeze-gc --no-freeze-gc --max-lora-rank --tensor-parallel-size --num-speculative-tokens
    --lora --input-encoding --prompt-key --prompt-logprobs --revision --trace
"""
PROGRAM_FLAGS = {
    "draw_loads.py": """--out --redraw --seq-lens --heads --kv-heads --head-dim --block-size
        --follow --query-lens --processors --vocab-size --temperature --top-k --top-p""",
    "roofline.py": "--model --prompt-length --plot",
    "latency_under_load.py": "--model --budgets --rates --requests --ttft-goal --tpot-goal --plot",
}
# The other files that a lesson's or a lab's command names.
COMMANDS = """
    docs/examples/warmup_and_sleep.py docs/examples/train_and_sample.py
    docs/examples/list_aliasing.py docs/examples/look_at_a_picture.py
    docs/examples/city.schema.json docs/examples/ladder/primer.py
    docs/examples/ladder/attention_1_one_query.py docs/examples/ladder/attention_2_online_softmax.py
    docs/examples/ladder/attention_3_pages.py docs/examples/ladder/attention_4_grouped_heads.py
    docs/examples/ladder/attention_5_split_kv.py docs/examples/ladder/sampling_1_argmax.py
    docs/examples/ladder/sampling_2_gumbel_max.py docs/examples/ladder/sampling_3_pivot_search.py
    kernels/attention.py kernels/sampling.py tests/kernels/compile_engine.py
    tests/kernels/compile_ladder.py tests/benchmarks/report.py tests/benchmarks/test_host.py
    tests/benchmarks/test_roofline.py tests/benchmarks/test_latency.py
    tests/benchmarks/test_collector.py tests/count_lines.py tests/labs/test_1_shortest_first.py
    tests/labs/test_2_proposer.py tests/labs/test_3_sampling_filter.py
    tests/labs/test_4_sliding_window.py tests/labs/test_5_lora_kernel.py
    tests/labs/test_6_int8_weights.py tests/labs/test_7_draft_model.py
"""
SAMPLE_FIELDS = "index text token_ids logprobs cumulative_logprob finish_reason stop_reason"
# Request i has seed i and the prompt that `story` makes. These are SmolLM2-135M-Instruct's tokens.
SEEDED = [
    ({"temperature": 0}, [1980, 253, 655, 28, 665, 436, 253, 1805, 8180, 3365]),
    ({}, [253, 655, 281, 253, 24040, 7815, 28, 665, 436, 253]),
    ({"temperature": 0.7, "top_p": 0.9}, [253, 655, 28, 665, 436, 253, 9077, 3150, 30, 378]),
    ({"temperature": 1.5, "top_k": 40}, [28, 347, 282, 253, 1962, 3413, 411, 354, 46554, 40930]),
    ({"min_p": 0.1}, [2026, 198, 198, 1348, 314, 253, 1109, 4187, 975, 357]),
    (
        {"top_k": 20, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 1.2},
        [260, 3398, 28, 339, 3680, 800, 8463, 1495, 284, 3984],
    ),
    (
        {"temperature": 2, "top_p": 0.5},
        [17280, 4249, 47352, 23227, 235, 1589, 6651, 451, 3122, 1783],
    ),
]
FROM_THE_ENGINES_SEED = [
    [1980, 253, 655, 28, 339, 8556],
    [15054, 253, 5885, 365, 33, 41],
    [1980, 253, 655, 28, 281, 260],
    [392, 2316, 5340, 260, 3787, 28],
]


@pytest.fixture(scope="module")
def llm(folder):
    return tiny.engine(folder)


def assert_accepts(function, released):
    """The old arguments are all there, in order. Any new one is optional."""
    old = inspect.signature(eval(f"lambda {released}: None")).parameters
    new = inspect.signature(function).parameters
    for position, (name, parameter) in enumerate(old.items()):
        assert (new[name].default, new[name].kind) == (parameter.default, parameter.kind)
        assert parameter.kind >= parameter.KEYWORD_ONLY or list(new)[position] == name
    for added in (new[name] for name in new.keys() - old.keys()):
        assert added.default is not added.empty or added.kind == added.VAR_KEYWORD


def assert_has(thing, names):
    assert [name for name in names.split() if not hasattr(thing, name)] == []


@pytest.mark.parametrize("name", METHODS)
def test_methods(llm, name):
    assert_accepts(attrgetter(name)(llm), METHODS[name])


def test_the_tokenizer(llm):
    for name, released in TOKENIZER_METHODS.items():
        assert_accepts(getattr(llm.get_tokenizer(), name), released)
    assert llm.get_tokenizer().eos_token_id == tiny.EOS


def test_engine_options_and_their_defaults(folder, llm):
    defaults = type(llm.engine.config)(folder)
    assert {name: getattr(defaults, name) for name in ENGINE_OPTIONS} == ENGINE_OPTIONS
    given = ENGINE_OPTIONS | {"device": "cpu", "speculative_config": SPECULATIVE_OPTIONS}
    with LLM(model=folder, **given) as explicit:
        by_default = type(llm.engine.config)(folder, speculative_config={})
        assert explicit.engine.config.speculative_config == by_default.speculative_config
    tiny.engine(folder, enable_sleep_mode=False).sleep()
    assert warmup.FULL_SIZE_ON_CPU is False


def test_what_goes_in():
    assert {name: getattr(SamplingParams(), name) for name in SAMPLING_PARAMS} == SAMPLING_PARAMS
    assert SamplingParams(**SAMPLING_PARAMS) == SamplingParams()
    kinds = "regex=None, json=None, choice=None, grammar=None, json_object=None"
    assert_accepts(StructuredOutputsParams.__init__, f"self, *, {kinds}")
    assert_accepts(LoRARequest, "lora_name, lora_int_id, lora_path")


def test_what_comes_out(llm):
    (result,) = llm.generate("hello", tiny.greedy(1, logprobs=0))
    assert_has(result, "request_id prompt prompt_token_ids outputs finished num_cached_tokens")
    assert_has(result, "prompt_logprobs metrics")
    assert_has(result.metrics, "arrival_time first_scheduled_time first_token_time finished_time")
    assert_has(result.outputs[0], SAMPLE_FIELDS)
    (logprob,) = result.outputs[0].logprobs[0].values()
    assert_has(logprob, "logprob rank decoded_token")
    assert_has(llm.stats(), "steps preemptions cached_tokens draft_tokens accepted_draft_tokens")
    assert_has(llm.stats(), "free_blocks total_blocks")


def test_the_commands_flags_and_its_json_lines(folder, capsys):
    with pytest.raises(SystemExit):
        generate.main(["--help"])
    options = " ".join(re.findall(r"(?m)^  (--.*?)(?:  |$)", capsys.readouterr().out))
    assert set(FLAGS.split()) <= set(re.findall(r"--[\w-]+", options))
    arguments = ["--model", str(folder), "--device", "cpu", "--max-tokens", "2", "--output", "-"]
    assert generate.main([*arguments, "hello"]) == 0
    assert set(json.loads(capsys.readouterr().out)) >= {"prompt", *SAMPLE_FIELDS.split()}


@pytest.mark.parametrize("name, flags", [("csv", ["--prompt-key", "question"]), ("json", [])])
def test_csv_and_json_input(folder, capsys, name, flags):
    path = tiny.ROOT / f"tests/formats/input_v1.{name}"
    arguments = ["--model", str(folder), "--device", "cpu", "--input", str(path), "--output", "-"]
    more = ["--max-tokens", "2", "--ignore-eos", "--prompt-logprobs", "0"]
    assert generate.main([*arguments, *more, *flags]) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(int(line["id"]), len(line["token_ids"])) for line in (first, second)] == [
        (7, 2),
        (8, 1),
    ]
    assert first.get("Question", first.get("prompt")) == 'Hello, "world"'
    assert len(first["prompt_logprobs"]) == len(first["prompt_token_ids"])


@pytest.mark.slow
def test_lab_results(tmp_path):
    lab = "test_1_shortest_first"
    scored = f"tests/labs/{lab}.py::test_mean_completion_step"
    command = "-m", "pytest", scored, "--lab-results", tmp_path / "results.json"
    tiny.python(*command, cwd=tiny.ROOT, check=False)
    entry = json.loads((tmp_path / "results.json").read_text())[lab]
    assert set(entry) >= {"passed", "score", "seconds", "tests", "unit", "goal"}
    assert set(entry["tests"].values()) <= {"passed", "failed"} and entry["score"] > 0


def test_the_lessons_commands():
    assert [path for path in COMMANDS.split() if not (tiny.ROOT / path).exists()] == []
    for name, flags in PROGRAM_FLAGS.items():
        source = (tiny.ROOT / "docs/examples" / name).read_text("utf-8")
        assert set(flags.split()) <= set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', source))


def story(i):
    return f"Story {i}: Once" + " upon" * i


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_seeds_give_the_released_tokens(backend):
    params = [SamplingParams(seed=i, max_tokens=10, **more) for i, (more, _) in enumerate(SEEDED)]
    with tiny.engine(tiny.SMOLLM2, backend=backend, seed=7) as llm:
        tokens = tiny.tokens(llm, [story(i) for i in range(len(SEEDED))], params)
        assert tokens == [expected for _, expected in SEEDED]
        unseeded = SamplingParams(n=2, max_tokens=6)
        assert tiny.tokens(llm, [story(0), story(0)], unseeded) == FROM_THE_ENGINES_SEED

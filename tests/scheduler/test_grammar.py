"""Constrained decoding: a reply that the grammar ends always matches it."""

import itertools
import json
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from llguidance import LLTokenizer
from tokenizers import Tokenizer

from nanoserve import SamplingParams, StructuredOutputsParams
from nanoserve.loading import grammar_source
from nanoserve.scheduler.grammar import Matcher
from tests import tiny

REGEX = r"(cats ){3,6}[0-9]{2}你好?"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
CHOICES = ["yes", 'a "b" | c\\', "你好🌶", "a.*", "", "line\nbreak"]


def constrained(seed=0, bias=None, n=1, **grammar):
    outputs = StructuredOutputsParams(**grammar)
    return SamplingParams(
        structured_outputs=outputs, max_tokens=200, seed=seed, logit_bias=bias, n=n
    )


@pytest.fixture(scope="module")
def llm(folder):
    return tiny.engine(folder)


def texts(llm, params):
    samples = tiny.samples(llm, "hello", params)
    assert {sample.finish_reason for sample in samples} == {"stop"}
    return [sample.text for sample in samples]


def test_regex(llm):
    replies = texts(llm, constrained(n=12, regex=REGEX))
    assert all(re.fullmatch(REGEX, text) for text in replies) and len(set(replies)) > 1


def test_choices_are_text_not_patterns(llm):
    params = constrained(n=100, choice=CHOICES)
    params.temperature = 100
    assert set(texts(llm, params)) == set(CHOICES)


@pytest.mark.parametrize(
    "schema", [SCHEMA, json.dumps(SCHEMA), SCHEMA | {"x-guidance": {"whitespace_pattern": "\\s*"}}]
)
def test_json_finishes_though_newline_is_heavily_biased(llm, schema):
    (newline,) = llm.get_tokenizer().encode("\n", add_special_tokens=False)
    for text in texts(llm, constrained(n=3, bias={newline: 100}, json=schema)):
        assert json.loads(text) in ({"ok": True}, {"ok": False})


@pytest.mark.parametrize(
    "options", [{"max_num_batched_tokens": 8}, {"num_kv_blocks": 30, "block_size": 4}]
)
def test_a_mixed_batch_with_drafts_and_a_sleep_equals_solo_runs(folder, solo, options):
    llm = tiny.engine(folder, speculative_config=tiny.DRAFTS, **options)
    params = [constrained(1, regex=REGEX), constrained(2, json=SCHEMA), tiny.greedy(40)] * 2
    prompts = [f'cats cats cats {{"ok":true}} {i}' for i in range(6)]
    for i, request in enumerate(zip(prompts, params)):
        llm.engine.add_request(str(i), *request)
    outputs = {output.request_id: output for _ in range(9) for output in llm.engine.step()}
    llm.sleep(), llm.wake_up()
    outputs |= tiny.drain(llm)
    for i, request in enumerate(zip(prompts, params)):
        assert outputs[str(i)].outputs[0].token_ids == solo(*request)
    assert llm.stats().accepted_draft_tokens


@pytest.mark.parametrize(
    "grammar",
    [
        {"regex": "(unclosed"},
        {"regex": r"(a)\1"},
        {"regex": "(?=a)a"},
        {"json": "{not json"},
        {"json": "[" * 50_000},
        {"json": {"type": "nonsense"}},
        {"json": {"type": "array", "uniqueItems": True}},
        {"json": {"type": "integer", "minimum": 5, "maximum": 3}},
        {"json": {"description": "x" * 300_000}},
    ],
    ids=lambda grammar: str(grammar)[:40],
)
def test_a_bad_grammar_is_refused_at_submission(llm, grammar):
    with pytest.raises(ValueError, match=f"Prompt 1: The .*{next(iter(grammar))}"):
        llm.generate(["a", "b"], [tiny.greedy(), constrained(**grammar)])
    tiny.assert_idle(llm)


def test_a_matcher_that_fails_later_ends_only_its_request(llm, solo, monkeypatch):
    masks, calls = Matcher.masks, iter(range(100))

    def failing(self, *args):
        if next(calls) % 3 == 2:
            self.state.consume_token(llm.get_tokenizer().encode("!")[-1])  # not in the grammar
        return masks(self, *args)

    monkeypatch.setattr(Matcher, "masks", failing)
    failed, other = tiny.samples(llm, ["a", "b"], [constrained(regex=REGEX), tiny.greedy()])
    assert failed.finish_reason == "abort" and failed.stop_reason.startswith("grammar failed")
    assert other.token_ids == solo("b", tiny.greedy())
    with pytest.raises(RuntimeError, match="grammar failed"):
        list(llm.stream("a", constrained(regex=REGEX)))


def test_llguidance_is_needed_only_on_first_use(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    llm = tiny.engine(folder)
    assert len(tiny.tokens(llm, "a", tiny.greedy())[0]) == 16
    with pytest.raises(ValueError, match="pip install llguidance"):
        llm.generate("a", constrained(regex="a"))


@pytest.mark.parametrize(
    "grammar",
    ['root ::= "cats" (" " [0-9])+ "."', '?start: "cats" (" " /[0-9]/)+ "."'],
    ids=["GBNF", "Lark"],
)
def test_a_grammar_in_either_notation(llm, grammar):
    assert all(
        re.fullmatch(r"cats( \d)+\.", t) for t in texts(llm, constrained(n=3, grammar=grammar))
    )


def test_any_json_object(llm):
    (closing,) = llm.get_tokenizer().encode("}", add_special_tokens=False)
    assert [
        json.loads(t) for t in texts(llm, constrained(bias={closing: 99}, json_object=True))
    ] == [{}]


@pytest.mark.parametrize("drafts", [None, tiny.DRAFTS])
def test_a_stop_token_stops_wherever_the_grammar_may_end(folder, drafts):
    params = constrained(bias={tiny.BOS: 99}, regex="1{3}[0-9]*")
    params.stop_token_ids = [tiny.BOS]
    (sample,) = tiny.samples(tiny.engine(folder, speculative_config=drafts), "1111", params)
    assert (sample.text, sample.finish_reason, sample.stop_reason) == ("111", "stop", tiny.BOS)


def test_so_does_a_stop_string_that_is_a_special_token(llm):
    params = constrained(bias={tiny.BOS: 99}, regex="1{3}[0-9]*")
    params.stop = ["<s>"]
    assert texts(llm, params) == ["111"]


def test_a_tokenizer_with_more_tokens_than_the_model(tmp_path):
    folder = tiny.save_tokenizer(tiny.save_config(tmp_path, vocab_size=288))
    llm = tiny.engine(folder, load_format="dummy")
    assert llm.get_tokenizer().backend.get_vocab_size() > 288
    (sample,) = tiny.samples(llm, [5], constrained(regex="[a-z]{9}"))
    assert re.fullmatch("[a-z]{9}", sample.text)


def test_thousands_of_ways_to_go_on(llm):
    labels = [f"label {i}" for i in range(10_000)]
    assert texts(llm, constrained(choice=labels))[0] in labels
    properties = {f"p{i}": {"type": "null"} for i in range(700)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    samples = tiny.samples(llm, "a", constrained(json=schema))
    assert "abort" not in [sample.finish_reason for sample in samples]


def chain_of_references(length):
    links = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$defs": links | {f"{length}": {"type": "boolean"}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    "schema, reason",
    [
        (chain_of_references(5000), "nested too deeply"),
        ({"properties": {f"{i}": {} for i in range(8000)}}, "Keep to 5,000"),
    ],
    ids=["references", "properties"],
)
def test_a_ruinous_schema_is_refused_and_the_process_lives(llm, schema, reason):
    with pytest.raises(ValueError, match=reason):
        llm.generate("a", constrained(json=schema))
    assert texts(llm, constrained(json=chain_of_references(50)))[0].strip() in ("true", "false")


def test_a_long_chain_of_references_works_in_a_thread_with_a_small_stack(llm):
    usual = threading.stack_size(2**20)
    try:
        with ThreadPoolExecutor(1) as pool:
            (text,) = pool.submit(texts, llm, constrained(json=chain_of_references(1500))).result()
    finally:
        threading.stack_size(usual)
    assert text.strip() in ("true", "false")


BILLION = "((a{1000}){1000}){1000}"
RUINOUS = {"type": "string", "pattern": f"^{BILLION}$"}
FIELDS = {"age": {"type": "integer"}, "name": RUINOUS}


@pytest.mark.parametrize(
    "grammar, n",
    [
        ({"json": RUINOUS}, 1),
        ({"json": RUINOUS}, 512),
        ({"regex": f"[xy]{BILLION}"}, 32),
        ({"regex": "a{100000}"}, 1024),
        ({"grammar": f"start: /{BILLION}/"}, 1),
        ({"regex": "a?" * 200 + "a" * 100}, 1),
        ({"json": {"type": "object", "properties": FIELDS, "required": list(FIELDS)}}, 1),
    ],
    ids=["schema", "schema, 512 times", "later", "too many times", "Lark", "ambiguous", "property"],
)
@pytest.mark.slow
def test_a_short_but_ruinous_pattern_never_enters_this_process(llm, monkeypatch, grammar, n):
    monkeypatch.setattr(grammar_source, "new_matcher", None)
    with pytest.raises(ValueError, match="The grammar"):
        llm.generate("a", constrained(n=n, **grammar))
    monkeypatch.undo()
    assert set(texts(llm, constrained(n=2, regex=f"b{{{n % 7}}}c"))) == {"b" * (n % 7) + "c"}


def test_the_trial_adds_up_masks_that_would_be_ordinary_with_a_whole_vocabulary(monkeypatch):
    """The clock is faked: each mask takes 8 ms, as those of a{100000} do on a fast processor."""
    ticks = itertools.count(step=0.008)
    monkeypatch.setattr(time, "thread_time", lambda: next(ticks))
    vocabulary = LLTokenizer("byte")
    assert grammar_source._try(vocabulary, "regex", "a{9}", num_samples=32)
    with pytest.raises(ValueError, match="hold up other requests"):
        grammar_source._try(vocabulary, "regex", "a{9}", num_samples=256)


def test_a_pattern_that_failed_in_one_reply_still_serves_the_next(llm):
    regex = f"z|[cd][ef]{BILLION}"  # the trial takes the highest byte, so it sees only the z
    (z,) = llm.get_tokenizer().encode("z", add_special_tokens=False)
    (failed,) = tiny.samples(llm, "a", constrained(bias={z: -100}, regex=regex))
    assert failed.finish_reason == "abort"
    assert texts(llm, constrained(bias={z: 100}, regex=regex)) == ["z"]


def test_a_long_forced_text_is_still_served_for_one_sample(llm):
    params = constrained(regex="a{20000}")
    params.max_tokens = 5
    (sample,) = tiny.samples(llm, "a", params)
    assert (sample.text, sample.finish_reason) == ("aaaaa", "length")


@pytest.mark.parametrize("drafts", [None, tiny.DRAFTS])
def test_masks_that_turn_slow_end_only_their_own_request(folder, solo, monkeypatch, drafts):
    """The clock is faked: from the third step on, each mask takes 0.2 s."""
    llm, clock, mask = tiny.engine(folder, speculative_config=drafts), [0], Matcher._mask

    def slow(self, state):
        clock[0] += 0.2 * (llm.engine.scheduler.stats.steps >= 2)
        return mask(self, state)

    monkeypatch.setattr(Matcher, "_mask", slow)
    monkeypatch.setattr(time, "thread_time", lambda: clock[0])
    *failed, other = tiny.samples(
        llm, ["a", "b"], [constrained(n=12, regex="a{99}"), tiny.greedy()]
    )
    assert all("hold up" in sample.stop_reason for sample in failed) and clock[0] < 2
    assert other.token_ids == solo("b", tiny.greedy())
    if not drafts:  # one sample alone stays within what a step allows
        assert texts(llm, constrained(regex="a{9}")) == ["a" * 9]


def test_ordinary_patterns_share_one_trial_process_which_ends_with_the_engine(folder):
    with tiny.engine(folder) as llm:
        seen = set()
        for count in 1, 2, 3:
            assert texts(llm, constrained(regex=f"z{{{count}}}")) == ["z" * count]
            seen |= set(llm.engine.input_processor.trials.idle)
    (process,) = seen
    assert process.poll() is not None


@pytest.mark.parametrize("token", ["<think>", f"<[{tiny.VOCAB - 1}]>"])
def test_a_grammar_that_names_a_token_is_tried_like_any_other(thinker, monkeypatch, token):
    assert texts(thinker, constrained(grammar=f'start: {token} "a"'))[0].endswith("a")
    monkeypatch.setattr(grammar_source, "new_matcher", None)
    with pytest.raises(ValueError, match="The grammar"):
        thinker.generate("a", constrained(grammar=f"start: {token} /{BILLION}/"))


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its tokenizer has an added token that is not special, as Qwen's has."""
    path = tiny.save_model(tmp_path_factory.mktemp("thinker"), vocab_size=tiny.VOCAB + 8)
    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(path / "tokenizer.json"))
    return tiny.engine(path)


@pytest.mark.parametrize("text", ["<think>ab", "a<think>"])
def test_a_pattern_may_spell_an_added_token(thinker, text):
    assert texts(thinker, constrained(regex=text)) == [text]


def test_a_trial_does_not_depend_on_its_surroundings(folder, tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("print('the user has a module of this name')")
    monkeypatch.setattr(sys, "path", [*filter(None, sys.path), Path("not a string")])
    monkeypatch.chdir(tmp_path)
    with tiny.engine(folder) as llm:
        assert texts(llm, constrained(regex="ab")) == ["ab"]
        (process,) = llm.engine.input_processor.trials.idle
        process.kill()
        process.wait()
        assert texts(llm, constrained(regex="cd")) == ["cd"]

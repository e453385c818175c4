"""Sending every weight ends with exactly that model, and anything less never generates."""

from contextlib import suppress
from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoserve.loading.checkpoint import EMBEDDING, LM_HEAD
from tests import tiny
from tests.engine.ctrl_c import interrupt_at

PROMPT = tiny.prompt(5)
BOTH = [EMBEDDING, LM_HEAD]
TABLE_NAMES = st.sampled_from([[EMBEDDING], [LM_HEAD], BOTH])
TRITON = pytest.param("triton", marks=[tiny.needs_triton, pytest.mark.slow])
quick = settings(max_examples=30)


def engine_and_models(tmp_path_factory, backend, is_tied):
    """The first model is the checkpoint. The last has its tables, and the second's layers."""
    shape = {"family": "qwen2", "tie_word_embeddings": is_tied, "num_hidden_layers": 1}
    folders = [tiny.save_model(tmp_path_factory.mktemp("m"), seed=s, **shape) for s in (1, 2)]
    models = [tiny.reference(folders[i]) for i in (0, 1, 1)]
    for weight in models[0].parameters():  # so that the numba back end packs it in fp16
        weight.data = weight.data.bfloat16().float()
    models[2].load_state_dict({name: models[0].state_dict()[name] for name in BOTH}, strict=False)
    models[0].save_pretrained(folders[0])
    device = tiny.DEVICE if backend == "triton" else "cpu"
    return tiny.engine(folders[0], backend=backend, device=device, num_kv_blocks=4), models


@pytest.fixture(scope="module", params=["numba", "torch", TRITON])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def tied(tmp_path_factory, backend):
    return engine_and_models(tmp_path_factory, backend, is_tied=True)


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def either(request, tmp_path_factory, backend):
    return engine_and_models(tmp_path_factory, backend, is_tied=request.param)


def draw_calls(data, state, table_names=BOTH):
    """The state's tensors, shuffled and cut into calls. A table tends to be at one end."""
    names = data.draw(st.permutations([name for name in state if name not in BOTH]))
    for name in table_names:
        names.insert(data.draw(st.sampled_from([0, len(names) // 2, len(names)])), name)
    calls = [[]]
    for name in names:
        if calls[-1] and data.draw(st.booleans()):
            calls.append([])
        calls[-1].append((name, state[name]))
    return calls


def send(llm, calls):
    for call in calls:
        llm.reload_weights(call)


def step(llm):
    llm.generate(PROMPT, tiny.greedy(1), use_tqdm=False)


def assert_holds(llm, model):
    tiny.assert_matches(llm, model, PROMPT, count=1)


def do_anything(data, llm, models):
    calls = draw_calls(data, data.draw(st.sampled_from(models)).state_dict())
    match data.draw(st.sampled_from(["whole", "part", "Ctrl-C", "step", "refusal", "sleep"])):
        case "whole":
            send(llm, calls)
        case "part":
            send(llm, calls[: data.draw(st.integers(1, len(calls)))])
        case "Ctrl-C":
            with interrupt_at(data.draw(st.integers(0, 800)), skipped=["kernels"]):
                send(llm, calls)
        case "step":
            with suppress(RuntimeError, ValueError):
                step(llm)
        case "refusal":
            with pytest.raises(ValueError, match="no weight"):
                llm.reload_weights([*calls[0], ("nonsense", torch.ones(1))])
        case "sleep":
            llm.sleep(level=2), llm.wake_up()


@quick
@given(data=st.data())
def test_sending_every_weight_gives_that_model_whatever_came_before(either, data):
    llm, models = either
    llm.reload_weights()
    for _ in range(data.draw(st.integers(0, 4))):
        do_anything(data, llm, models)
    model = data.draw(st.sampled_from(models))
    calls = draw_calls(data, model.state_dict())
    repeats = data.draw(st.lists(st.sampled_from(calls), max_size=3))
    send(llm, calls + repeats)
    assert_holds(llm, model)


@quick
@given(data=st.data())
def test_where_a_weight_comes_twice_the_later_one_counts(either, data):
    """The last two models differ in their tables alone, and the first and last in all else."""
    llm, models = either
    llm.reload_weights()
    first = data.draw(st.integers(0, 1))
    send(llm, draw_calls(data, models[first].state_dict()))
    state = models[2].state_dict()
    changed = {name: state[name] for name in state if (name in BOTH) == (first == 1)}
    send(llm, draw_calls(data, changed, [name for name in BOTH if name in changed]))
    assert_holds(llm, models[2])


@quick
@given(data=st.data())
def test_a_tied_table_may_come_under_either_name_or_both(tied, data):
    """Only one name and then the other needs a step between, or it would be an untied model."""
    llm, models = tied
    llm.reload_weights()
    earlier_names = BOTH
    for model in data.draw(st.permutations(models))[:2]:
        names = data.draw(TABLE_NAMES)
        if {*names}.isdisjoint(earlier_names) or data.draw(st.booleans()):
            step(llm)
        send(llm, draw_calls(data, model.state_dict(), names))
        earlier_names = names
    assert_holds(llm, model)


@quick
@given(data=st.data())
def test_two_different_tables_never_generate(tied, data):
    llm, models = tied
    llm.reload_weights()
    if data.draw(st.booleans()):
        earlier = data.draw(st.sampled_from(models))
        names = data.draw(st.sampled_from([[EMBEDDING], BOTH]))
        send(llm, draw_calls(data, earlier.state_dict(), names))
    state = models[1].state_dict() | {LM_HEAD: models[1].lm_head.weight.detach().clone()}
    state[LM_HEAD][data.draw(st.integers(0, tiny.VOCAB - 1)), 3] += 1e-3
    calls = draw_calls(data, state)
    if any(dict(call).keys() >= {*BOTH} for call in calls):
        with pytest.raises(ValueError, match="differs from"):
            send(llm, calls)
        return
    send(llm, calls)
    with pytest.raises(ValueError, match="differs from"):
        step(llm)
    with pytest.raises(RuntimeError, match=EMBEDDING):
        step(llm)


def test_two_tables_in_one_call_are_refused_before_anything_changes(tied):
    llm, models = tied
    llm.reload_weights()
    state = models[1].state_dict()
    with pytest.raises(ValueError, match="differs from"):
        llm.reload_weights(state | {LM_HEAD: state[LM_HEAD].flip(1)})  # the same numbers
    assert_holds(llm, models[0])


def test_a_stray_head_is_refused_once_and_then_forgotten(tied):
    llm, models = tied
    llm.reload_weights()
    llm.reload_weights({LM_HEAD: models[0].lm_head.weight})
    llm.reload_weights(models[1].named_parameters())
    with pytest.raises(ValueError, match="differs from.*Send the table again"):
        step(llm)
    llm.reload_weights(models[1].named_parameters())
    assert_holds(llm, models[1])


@quick
@given(data=st.data())
def test_an_update_that_lacks_a_weight_never_generates(tied, data):
    llm, models = tied
    llm.reload_weights()
    state = models[1].state_dict()
    left_out = data.draw(st.sampled_from(sorted(state.keys() - {LM_HEAD})))
    del state[left_out]
    send(llm, draw_calls(data, state, [] if left_out == EMBEDDING else data.draw(TABLE_NAMES)))
    with pytest.raises(RuntimeError, match=left_out):
        step(llm)


def test_a_part_of_a_fused_weight_and_then_every_weight(either):
    llm, models = either
    llm.reload_weights()
    state = models[0].state_dict()
    llm.reload_weights(
        {name: state[name] for name in state if "q_proj" in name or "v_proj" in name}
    )
    with pytest.raises(RuntimeError, match="not loaded"):
        step(llm)
    llm.reload_weights(models[1].named_parameters())
    assert_holds(llm, models[1])


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [True, False])
def test_ctrl_c_at_any_line_of_a_call_never_runs_a_mixture(tmp_path_factory, is_tied):
    llm, models = engine_and_models(tmp_path_factory, "numba", is_tied)
    wholes = [model(torch.tensor([PROMPT])).logits[:, -1].detach() for model in models[:2]]
    seen = tiny.record_logits(llm)
    for target in count():
        llm.reload_weights(models[0].named_parameters())
        if target % 2:
            step(llm)
        with interrupt_at(target // 2, skipped=["kernels"]) as raised:
            llm.reload_weights(models[1].state_dict())
        with suppress(RuntimeError):
            step(llm)
            assert any(torch.allclose(seen[-1], whole, atol=1e-4, rtol=0) for whole in wholes)
        if not raised:
            break
    assert target > 300


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t.to_sparse(),
        lambda t: t.to_sparse_csr(),
        lambda t: t.to_mkldnn(),
        lambda t: torch.nested.nested_tensor(list(t)),
        lambda t: t.to("meta"),
        lambda t: t.long(),
        lambda t: t.numpy(),
        lambda t: t.tolist(),
    ],
)
def test_what_is_not_a_plain_tensor_is_refused_before_anything_changes(tied, spoil):
    llm, models = tied
    llm.reload_weights()
    state, name = models[1].state_dict(), "model.layers.0.mlp.up_proj.weight"
    with pytest.raises(TypeError, match=name):
        llm.reload_weights(state | {name: spoil(state[name])})
    assert_holds(llm, models[0])

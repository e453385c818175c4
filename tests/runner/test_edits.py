"""Any line of PyTorch can go between two lines of the decoder, and means the same on `numba`.

The lines are put into the decoder's own source, wherever it has a statement today.
"""

import ast
import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoserve.runner import decoder
from tests import tiny

SOURCE = inspect.getsource(decoder)
PROMPTS = [tiny.prompt(6), tiny.prompt(1, seed=1)]
# Each is a line that a student might write about a tensor `x`.
LINES = [
    "x = x + torch.linspace(-1, 1, x.shape[-1])",  # a steering vector
    "x += 0.25",
    "x = x.clamp(-0.5, 0.5)",
    "x.clamp_(min=-0.5)",
    "assert x.norm().item() >= 0",
    "x[..., ::2] = 0",
    "x = torch.softmax(x, dim=-1)",
    "x = torch.nn.functional.layer_norm(x, x.shape[-1:], eps=0.1)",
    "x = x.double().tanh().float()",
    "x = x * torch.nn.Parameter(torch.tensor(0.5))",
    "x = x.flip(-1)",
    "x = torch.stack([x, -x], dim=-1)[..., 0]",  # strided
    "x = x.transpose(0, -1).contiguous().transpose(0, -1)",
    # Not the cache, which has 4 dimensions: writes to an expanded tensor land in no set order.
    "if x.ndim < 4: x = x.mean(dim=0, keepdim=True).expand_as(x)",
]


def statements(tree):
    """Each simple statement that a step runs, with its block and its function."""
    (model,) = [node for node in tree.body if getattr(node, "name", "") == "Decoder"]
    for function in model.body:
        if isinstance(function, ast.FunctionDef) and function.name != "__init__":
            for parent in ast.walk(function):
                if isinstance(parent, ast.FunctionDef | ast.For):
                    yield from ((function, parent.body, node) for node in parent.body)


def edited_decoder(place, choice, line):
    """The class, with `line` before one statement. It is applied to one of the tensors there."""
    tree = ast.parse(SOURCE)
    function, block, statement = list(statements(tree))[place]
    names = set(local_names(function))
    added = "chosen = choose(locals())\n"
    for name in sorted(names):
        added += f"if chosen == {name!r}: {name} = edit({name})\n"
    index = block.index(statement)
    block[index:index] = ast.parse(added).body

    def choose(variables):
        tensors = [name for name, x in variables.items() if is_float(x)]
        return sorted(tensors)[choice % len(tensors)] if tensors else None

    def edit(x):
        variables = {"x": x, "torch": torch}
        exec(line, variables)
        return variables["x"]

    module = {"choose": choose, "edit": edit}
    exec(compile(ast.fix_missing_locations(tree), decoder.__file__, "exec"), module)
    return module["Decoder"]


def local_names(function):
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The tokens and the logits of a class of decoder, on a back end. Qwen3 has the most parts."""
    folder = tiny.save_model(tmp_path_factory.mktemp("qwen3"), "qwen3", attention_bias=True)
    options = {"num_kv_blocks": 4, "enable_prefix_caching": False}
    engines = {name: tiny.engine(folder, backend=name, **options) for name in ("torch", "numba")}
    logits = {name: tiny.record_logits(llm) for name, llm in engines.items()}
    runners = {name: llm.engine.worker.runner for name, llm in engines.items()}

    def run(backend, decoder_class):
        runner = runners[backend]
        runner.decoder.__class__ = decoder_class
        engines[backend].sleep()  # a line may have changed the cache or the weights in place
        engines[backend].wake_up()
        engines[backend].reload_weights()
        logits[backend].clear()
        return tiny.tokens(engines[backend], PROMPTS, tiny.greedy(3)), torch.cat(logits[backend])

    return run


@settings(max_examples=150)
@given(
    place=st.integers(0, len(list(statements(ast.parse(SOURCE)))) - 1),
    choice=st.integers(0, 7),
    line=st.sampled_from(LINES),
)
def test_a_line_anywhere_means_the_same_on_numba(run, place, choice, line):
    edited = edited_decoder(place, choice, line)
    expected_tokens, expected_logits = run("torch", edited)
    tokens, logits = run("numba", edited)
    torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=0)
    assert tokens == expected_tokens


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_the_lines_do_reach_the_model(run, backend):
    _, unchanged = run(backend, decoder.Decoder)
    _, steered = run(backend, edited_decoder(place=-1, choice=0, line=LINES[0]))
    assert not torch.allclose(steered, unchanged, atol=0.01)


@pytest.mark.parametrize(
    "backend", ["torch", "numba", pytest.param("triton", marks=tiny.needs_triton)]
)
def test_logits_may_come_in_any_layout(folder, solo, backend, monkeypatch):
    params = tiny.greedy(3, temperature=1, seed=0, logit_bias={5: 2})
    expected = [solo(prompt, params) for prompt in PROMPTS]
    plain = decoder.Decoder.compute_logits
    monkeypatch.setattr(decoder.Decoder, "compute_logits", lambda *a: plain(*a).T.contiguous().T)
    assert tiny.tokens(tiny.engine(folder, backend=backend), PROMPTS, params) == expected


def test_the_norms_and_the_cache_are_tensors_and_a_row_can_be_read(folder):
    llm = tiny.engine(folder, backend="numba")
    runner = llm.engine.worker.runner
    model = tiny.reference(folder).model
    assert runner.decoder.norm.data.equal(model.norm.weight)
    assert runner.decoder.embedding.look_up(torch.tensor(42)).equal(model.embed_tokens.weight[42])
    assert all(type(tensor) is torch.Tensor for layer in runner.cache for tensor in layer)


MATRIX_LINES = {
    "a logit lens": lambda model, x: x + (x @ model.lm_head.data.T)[:, : x.shape[1]],
    "steering": lambda model, x: x.add_(model.embedding.data[7]),
    "an ablation in place": lambda model, x: (model.layers[1].down.data.zero_(), x)[1],
    "a new matrix": lambda model, x: setattr(model.layers[1].out, "data", torch.eye(64)) or x,
}


@pytest.mark.parametrize("line", MATRIX_LINES.values(), ids=MATRIX_LINES)
def test_a_packed_matrix_can_be_read_and_changed(run, line):
    class Edited(decoder.Decoder):
        def forward(self, *arguments):
            return line(self, super().forward(*arguments))

    _, expected = run("torch", Edited)
    assert not torch.allclose(expected, run("torch", decoder.Decoder)[1], atol=0.01)
    torch.testing.assert_close(run("numba", Edited)[1], expected, atol=1e-4, rtol=0)


def test_the_engine_itself_never_unpacks_a_matrix(folder, adapters):
    llm = tiny.engine(folder, enable_lora=True)
    llm.sleep(), llm.wake_up()
    tiny.tokens(llm, PROMPTS, tiny.greedy(2, prompt_logprobs=1), adapters[0])
    runner = llm.engine.worker.runner
    assert all(each.is_packed for each in [runner.decoder.lm_head, *runner.weights.projections])


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_new_cache_holds_no_garbage(folder, backend, monkeypatch):
    llm = tiny.engine(folder, backend=backend, num_kv_blocks=4)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_ones)
    llm.engine.worker.runner.allocate_cache(4)
    assert not any(tensor.any() for layer in llm.engine.worker.runner.cache for tensor in layer)

"""A kernel takes a tensor in any layout, as PyTorch's own functions do, and never gives garbage."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.kernels.backends import named_backend
from tests.kernels.conftest import on_a_cpu
from tests.tiny import DEVICE, needs_triton

HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE, HIDDEN = 4, 2, 8, 4, 10
KERNELS = [
    "linear",
    "add_lora",
    "add_rms_norm",
    "silu_and_mul",
    "rope_and_write_kv",
    "paged_attention",
]
each_kernel = pytest.mark.parametrize("name", KERNELS)
quickly = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
TRITON = pytest.param("triton", marks=needs_triton)
NUMBA = pytest.param("numba", marks=on_a_cpu)
WRITTEN = {"add_lora": ["y"], "rope_and_write_kv": ["keys", "values"]}


def arguments_of(name, kernels, num_tokens):
    """By name. The values are the same for each back end."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    x = randn(num_tokens, HIDDEN)
    keys, values = kernels.new_cache((4, BLOCK_SIZE, KV_HEADS, HEAD_DIM), x)
    cache = {"keys": keys.copy_(randn(*keys.shape)), "values": values.copy_(randn(*keys.shape))}
    if name == "linear":
        return {"x": x, "weight": kernels.pack(randn(7, HIDDEN))}
    if name == "add_lora":
        stacks = {"a": randn(2, 3, HIDDEN), "b": randn(2, 3, 7)}
        slots = ints([1, 0, -1] * 3)[:num_tokens]
        return {"y": randn(num_tokens, 7), "x": x, **stacks, "lora_slots": slots}
    if name == "add_rms_norm":
        return {"x": x, "residual": randn(*x.shape), "weight": randn(HIDDEN), "eps": 1e-5}
    if name == "silu_and_mul":
        return {"gate_up": x}
    if name == "rope_and_write_kv":
        return {
            "qkv": randn(num_tokens, HEADS + 2 * KV_HEADS, HEAD_DIM),
            "cos": randn(num_tokens, 1, HEAD_DIM),
            "sin": randn(num_tokens, 1, HEAD_DIM),
            "slot_mapping": torch.arange(3, 3 + num_tokens, device=DEVICE),
            **cache,
            "norm": randn(2, HEAD_DIM),
            "eps": 1e-5,
        }
    query = randn(num_tokens, HEADS, HEAD_DIM)
    tables = ints([0, num_tokens]), ints([11]), ints([[2, 0, 3]])
    plan = kernels.plan_attention(*tables, num_tokens, 0, query.shape, keys)
    return {"query": query, **cache, "plan": plan}


def floats_in(name, num_tokens=1):
    """The arguments that a line in the decoder can reach, which a Linear's own are not."""
    arguments = arguments_of(name, named_backend("torch"), num_tokens)
    for matrix in {"linear": ["weight"], "add_lora": ["a", "b"]}.get(name, []):
        del arguments[matrix]
    return [key for key, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]


def outcome(name, kernels, num_tokens, changes):
    """What the kernel returns and what it writes, after `changes` to its arguments."""
    arguments = arguments_of(name, kernels, num_tokens)
    for key, change in changes.items():
        arguments[key] = change(arguments[key])
    result = getattr(kernels, name)(**arguments)
    return result, [arguments[key] for key in WRITTEN.get(name, [])]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@st.composite
def layouts(draw, may_overlap):
    """A function that lays a tensor out anew: permuted, with gaps, at an offset, or expanded."""
    order = draw(st.permutations(range(4)))
    steps = draw(st.lists(st.integers(1, 3), min_size=4, max_size=4))
    offset = draw(st.integers(0, 3))
    repeated = draw(st.sets(st.integers(0, 3), max_size=2 if may_overlap else 0))

    def lay_out(tensor):
        strides = [0] * tensor.ndim
        extent = 1
        for dim in (dim for dim in order if dim < tensor.ndim):
            strides[dim] = extent * steps[dim]
            extent = strides[dim] * tensor.shape[dim]
        memory = tensor.new_full((offset + extent,), torch.nan)
        result = memory.as_strided(tensor.shape, strides, offset).copy_(tensor)
        for dim in (dim for dim in repeated if dim < tensor.ndim):
            result = result.narrow(dim, 0, 1).expand(tensor.shape)
        return result

    return lay_out


@each_kernel
@quickly
@given(data=st.data(), num_tokens=st.sampled_from([1, 5, 9]))
def test_any_layout_gives_the_right_values(kernels, name, data, num_tokens):
    changes = {}
    for key in data.draw(st.lists(st.sampled_from(floats_in(name)), min_size=1, unique=True)):
        changes[key] = data.draw(layouts(may_overlap=key not in WRITTEN.get(name, [])))
    plainly = {key: lambda x, f=change: f(x).contiguous() for key, change in changes.items()}
    expected = outcome(name, named_backend("torch"), num_tokens, plainly)
    assert_same(outcome(name, kernels, num_tokens, changes), expected)


RESHAPES = {
    "one row": lambda x: x[:1],
    "no first dimension": lambda x: x[0],
    "a further dimension": lambda x: x[None],
    "a row fewer": lambda x: x[:-1],
    "twice the rows": lambda x: torch.cat([x, x]),
    "a column fewer": lambda x: x[..., :-1],
    "one column": lambda x: x[..., :1],
    "twice the columns": lambda x: torch.cat([x, x], dim=-1),
    "transposed": lambda x: x.transpose(0, -1),
    "a scalar": lambda x: x.sum(),
}


@each_kernel
@pytest.mark.parametrize("kernels", [TRITON, NUMBA], indirect=True)
def test_another_shape_gives_what_pytorch_gives_or_an_error(kernels, name):
    errors = RuntimeError, ValueError, IndexError, TypeError
    for key in floats_in(name):
        for what, change in RESHAPES.items():
            try:
                actual = outcome(name, kernels, 5, {key: change})
            except errors as error:
                assert "\n" not in str(error), (key, what)
                continue
            try:
                expected = outcome(name, named_backend("torch"), 5, {key: change})
            except errors:  # the kernel has broadcast it, where the reference does not
                like = arguments_of(name, kernels, 5)[key]
                widened = {key: lambda x, f=change, like=like: f(x).expand_as(like).clone()}
                expected = outcome(name, named_backend("torch"), 5, widened)
            assert_same(actual, expected)


@pytest.mark.parametrize("shape", [(HIDDEN,), (1, HIDDEN), (5, 1), ()], ids=str)
def test_an_activation_is_broadcast_against_the_residual(kernels, shape):
    """As after `x = x.mean(0)`, which is how a layer is ablated."""
    changes = {"x": lambda x: x.flatten()[: torch.Size(shape).numel()].view(shape)}
    expected = outcome("add_rms_norm", named_backend("torch"), 5, changes)
    assert_same(outcome("add_rms_norm", kernels, 5, changes), expected)


@pytest.mark.parametrize("kernels", [NUMBA], indirect=True)
def test_a_tensor_without_memory_is_never_read(kernels):
    changes = {"x": lambda x: torch._efficientzerotensor(x.shape)}
    expected = outcome("add_rms_norm", kernels, 5, {"x": torch.zeros_like})
    assert_same(outcome("add_rms_norm", kernels, 5, changes), expected)


@pytest.mark.parametrize("kernels", [TRITON], indirect=True)
def test_nothing_is_written_past_a_cache_that_was_cut_short(kernels):
    """Attention then refuses that cache, since it is not the one that was planned for."""
    arguments = arguments_of("rope_and_write_kv", kernels, 9)
    keys, values = arguments["keys"], arguments["values"]
    beyond = keys[1:].clone()
    kernels.rope_and_write_kv(**arguments | {"keys": keys[:1], "values": values[:1]})
    assert keys[1:].equal(beyond)


# Triton's back end leaves the products to PyTorch, and its activation takes any floats.
CHECKED = [pytest.param("numba", name, marks=on_a_cpu) for name in KERNELS]
for name in "add_rms_norm", "rope_and_write_kv", "paged_attention":
    CHECKED.append(pytest.param("triton", name, marks=needs_triton))


@pytest.mark.parametrize("kernels, name", CHECKED, indirect=["kernels"])
@pytest.mark.parametrize("target", [torch.float64, torch.float16, torch.int32, "meta"], ids=str)
def test_a_wrong_dtype_or_device_is_named_in_one_line(kernels, name, target):
    for key in floats_in(name):
        with pytest.raises(TypeError, match=rf"\A[^\n]*{target}[^\n]*\Z"):
            outcome(name, kernels, 5, {key: lambda x: x.to(target)})

import importlib
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from linearard_dist import attention_kl, relation_kl
from linearard_dist.kernels import kl_chunked
from tests.support import dense

GRADIENT_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 5e-3}


@st.composite
def cases(draw, longest, dims):
    return {
        "batch": draw(st.integers(1, 2)),
        "kv_heads": draw(st.integers(1, 2)),
        "group": draw(st.sampled_from([None, 1, 3])),  # None is a self-relation
        "length": draw(st.integers(1, longest) | st.integers(longest // 2, longest)),
        "dim": draw(dims),
        "padding": draw(st.sampled_from([None, "left", "right", "holes"])),
        "causal": draw(st.booleans()),
        "strided": draw(st.booleans()),
        "seed": draw(st.integers(0, 2**16)),
    }


def check(backend, device, dtype, *, length, dim, batch=2, kv_heads=2, group=None, padding=None, causal=True,
          strided=False, seed=0):  # fmt: skip
    generator = torch.Generator().manual_seed(seed)

    def pair(heads):
        student = torch.randn(batch, length, heads, 2 * dim, generator=generator) * 1.5 * dim**-0.25
        teacher = student + 0.4 * dim**-0.25 * torch.randn(student.shape, generator=generator)
        views = (x.to(device, dtype)[..., dim:].transpose(1, 2) for x in (student, teacher))
        return [x if strided else x.contiguous() for x in views]

    at = torch.arange(length)
    kept = torch.randint(0, length + 1, (batch, 1), generator=generator)
    masks = {
        "left": at >= length - kept,
        "right": at < kept,
        "holes": torch.rand(batch, length, generator=generator) > 0.3,
    }
    mask = masks[padding].to(device) if padding else None
    qs, qt = pair(kv_heads * (group or 1))
    ks, kt = pair(kv_heads) if group else (qs, qt)
    upstream = torch.randn(qs.shape[:3], generator=generator).to(device)

    exact = [x.double().requires_grad_() for x in ([qs, ks] if group else [qs])]
    expected = dense.attention_kl(exact[0], exact[-1], qt, kt, mask, causal)
    expected_grads = torch.autograd.grad(expected, exact, upstream.double())
    if padding:  # whatever padding holds must not matter
        for x in (qs, ks, qt, kt):
            x.masked_fill_(~mask[:, None, :, None], torch.nan)
        upstream.masked_fill_(~mask[:, None], torch.nan)
    students = [x.requires_grad_() for x in ([qs, ks] if group else [qs])]
    options = {"mask": mask, "causal": causal, "reduction": "none", "backend": backend}
    rows = attention_kl(qs, ks, qt, kt, **options) if group else relation_kl(qs, qt, **options)
    grads = torch.autograd.grad(rows, students, upstream)

    # The floor of 1e-7 a number is for rows with one visible key, where the exact answer is 0.
    pairs = [
        (rows, expected, 1e-4),
        *((g, e, GRADIENT_TOLERANCE[dtype]) for g, e in zip(grads, expected_grads, strict=True)),
    ]
    for value, reference, tolerance in pairs:
        assert (value - reference).norm() <= tolerance * reference.norm() + 1e-7 * value.numel() ** 0.5


@settings(max_examples=120)
@given(cases(150, st.integers(1, 256)), st.sampled_from(list(GRADIENT_TOLERANCE)))
def test_chunked_matches_the_dense_formula(case, dtype):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kl_chunked, "BLOCK_ELEMENTS", 1)
        check("chunked", "cpu", dtype, **case)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where there is a GPU")
@settings(max_examples=30)
@given(cases(140, st.sampled_from([1, 7, 16, 64, 80, 96, 256])), st.sampled_from([torch.float32, torch.float16]))
def test_triton_matches_the_dense_formula_in_the_interpreter(case, dtype):
    check("triton", "cpu", dtype, **case | {"kv_heads": 1} if case["dim"] > 64 else case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "case"),
    [
        (torch.bfloat16, {"length": 1024, "dim": 128}),
        (torch.bfloat16, {"length": 1001, "dim": 128, "padding": "left", "strided": True}),
        (torch.bfloat16, {"length": 777, "dim": 64, "padding": "right"}),
        (torch.bfloat16, {"length": 1300, "dim": 64, "strided": True}),
        (torch.bfloat16, {"length": 1, "dim": 64}),
        (torch.bfloat16, {"length": 333, "dim": 80, "padding": "holes"}),
        (torch.float16, {"length": 515, "dim": 96}),
        (torch.bfloat16, {"length": 300, "dim": 256, "padding": "left"}),
        (torch.bfloat16, {"length": 700, "dim": 256, "group": 2, "padding": "holes", "strided": True}),
        (torch.float16, {"length": 515, "dim": 160}),
        (torch.bfloat16, {"length": 1001, "dim": 128, "group": 4, "strided": True}),
        (torch.bfloat16, {"length": 515, "dim": 128, "causal": False}),
        (torch.bfloat16, {"length": 515, "dim": 64, "group": 3, "padding": "right"}),
        (torch.float16, {"length": 200, "dim": 7, "strided": True}),
        (torch.float32, {"length": 300, "dim": 80, "padding": "left", "strided": True}),
        (torch.float32, {"length": 150, "dim": 256, "causal": False, "group": 1}),
    ],
    ids=str,
)
def test_triton_matches_the_dense_formula_on_a_gpu(dtype, case):
    check("auto", "cuda", dtype, **case)


@pytest.fixture
def triangle(monkeypatch):
    """Sends short input to the triangular backward pass, in launches of a few heads. Returns a spy on that pass."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    kl_triangle = importlib.import_module("linearard_dist.kernels.kl_triangle")
    monkeypatch.setattr(kl_triangle, "MIN_LENGTH", 1)
    monkeypatch.setattr(kl_triangle, "MAX_SUM_BYTES", 3 * 1024 * 128 * 4)
    monkeypatch.setattr(kl_triangle, "backward", spy := mock.Mock(wraps=kl_triangle.backward))
    return spy


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "case"),
    [
        (torch.bfloat16, {"length": 1024, "dim": 128}),
        (torch.bfloat16, {"length": 1001, "dim": 128, "padding": "left", "strided": True}),
        (torch.bfloat16, {"length": 4200, "dim": 128, "padding": "right"}),
        (torch.bfloat16, {"length": 333, "dim": 80, "padding": "holes"}),
        (torch.bfloat16, {"length": 1, "dim": 128}),
        (torch.float16, {"length": 515, "dim": 96}),
    ],
    ids=str,
)
def test_the_triangular_backward_pass_matches_the_dense_formula(triangle, dtype, case):
    check("auto", "cuda", dtype, **case)
    assert triangle.call_count == 1


@pytest.mark.gpu
def test_deterministic_algorithms_repeat_where_the_triangular_pass_would_run(triangle):
    pair = near_pair(1, 4, 8192, 128, device="cuda", dtype=torch.bfloat16)
    fast = value_and_gradient(*pair)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (value_and_gradient(*pair) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert triangle.call_count == 1
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
    assert dense.relative_error(fast[1], first[1].double()) < GRADIENT_TOLERANCE[torch.bfloat16]


def value_and_gradient(student, teacher, function=relation_kl, **options):
    student = student.detach().requires_grad_()
    loss = function(student, teacher, **options)
    return loss.detach(), torch.autograd.grad(loss.sum(), student)[0]


def near_pair(*shape, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    student = 0.5 * torch.randn(shape, generator=generator)
    return student.to(device, dtype), (student + 0.2 * torch.randn(shape, generator=generator)).to(device, dtype)


def fast_dtype(device):
    return torch.bfloat16 if device == "cuda" else torch.float16


@pytest.mark.parametrize("backend", ["chunked", "triton"])
@pytest.mark.parametrize(("half", "dim"), [(False, 64), (True, 64), (True, 256)])
def test_logits_of_a_million_stay_finite_and_right(kernel_device, backend, half, dim):
    student, teacher = near_pair(1, 2, 150, dim, device=kernel_device)
    sizes = torch.rand(2, 1, 2, 150, 1, generator=torch.Generator().manual_seed(1)).to(kernel_device) * 1500
    dtype = fast_dtype(kernel_device) if half else torch.float32
    student, teacher = (((x + 1) * size).to(dtype) for x, size in zip((student, teacher), sizes, strict=True))
    assert (student.double() @ student.double().mT).max() / dim**0.5 > 1e6
    loss, grad = value_and_gradient(student, teacher, backend=backend)
    expected, expected_grad = value_and_gradient(
        student.double(), teacher, lambda s, t: dense.attention_kl(s, s, t, t).mean()
    )
    assert dense.relative_error(loss, expected) < 1e-4
    assert dense.relative_error(grad, expected_grad) < GRADIENT_TOLERANCE[dtype]
    assert relation_kl(student, student, backend=backend) == 0


@pytest.mark.parametrize("backend", ["chunked", "triton"])
def test_padding_stays_hidden_where_every_logit_is_far_below_zero(kernel_device, backend):
    dtype = fast_dtype(kernel_device)
    x = 3 * torch.stack(near_pair(2, 1, 2, 200, 64, device=kernel_device, dtype=dtype))
    x[:, 0, ..., 0], x[:, 1, ..., 0] = 32, -32  # [model, queries or keys, ...]
    at = torch.arange(200, device=kernel_device)[None]
    mask = (at > 130) & (at % 5 > 0)
    rows, grad = value_and_gradient(*x, lambda s, t: attention_kl(*s, *t, mask=mask, reduction="none", backend=backend))
    expected, expected_grad = value_and_gradient(*x.double(), lambda s, t: dense.attention_kl(*s, *t, mask))
    assert dense.relative_error(rows, expected) < 1e-4
    assert grad.isfinite().all()
    assert dense.relative_error(grad[..., 1:], expected_grad[..., 1:]) < GRADIENT_TOLERANCE[dtype]


@pytest.mark.parametrize("backend", ["chunked", "triton"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_calls_of_one_shape_each_use_their_own_values(kernel_device, backend, reduction):
    dtype = fast_dtype(kernel_device)
    first, second = near_pair(1, 2, 70, 64, device=kernel_device, dtype=dtype)
    for student, teacher, scale in ((first, second, 0.1), (second, first, 0.2)):
        options = {"scale": scale, "reduction": reduction, "backend": backend}
        loss = relation_kl(x := student.clone().requires_grad_(), teacher, **options)
        rows = dense.attention_kl(exact := student.double().requires_grad_(), exact, teacher, teacher, scale=scale)
        expected = getattr(rows, reduction)()
        (100 * (loss + expected)).backward()
        assert dense.relative_error(loss, expected) < 1e-4
        assert dense.relative_error(x.grad, exact.grad) < GRADIENT_TOLERANCE[dtype]


@pytest.mark.gpu
def test_the_backward_pass_may_get_its_inputs_in_another_layout():
    """Offloading hands them back contiguous, so the portable kernel's statistics reach Hopper's."""
    pair = near_pair(1, 2, 140, 256, device="cuda", dtype=torch.bfloat16)
    expected = value_and_gradient(*pair)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        found = value_and_gradient(*(x.mT.contiguous().mT for x in pair))
    assert dense.relative_error(found[1], expected[1].double()) < GRADIENT_TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("backend", ["chunked", "triton"])
def test_every_run_gives_the_same_bits(kernel_device, backend):
    pair = near_pair(
        1, 2, 4000 if kernel_device == "cuda" else 140, 64, device=kernel_device, dtype=fast_dtype(kernel_device)
    )
    first = value_and_gradient(*pair, backend=backend)
    for _ in range(3):
        torch.testing.assert_close(value_and_gradient(*pair, backend=backend), first, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["chunked", "triton"])
def test_compile_and_autocast_change_nothing(kernel_device, backend):
    pair = near_pair(1, 2, 70, 64, device=kernel_device, dtype=fast_dtype(kernel_device))
    expected = value_and_gradient(*pair, backend=backend)
    with torch.autocast(kernel_device, torch.bfloat16):
        torch.testing.assert_close(value_and_gradient(*pair, backend=backend), expected, rtol=0, atol=0)
    compiler = "inductor" if kernel_device == "cuda" and backend == "triton" else "aot_eager"
    compiled = torch.compile(relation_kl, fullgraph=True, backend=compiler)
    torch.testing.assert_close(value_and_gradient(*pair, compiled, backend=backend), expected)


def test_reductions_scale_and_gradient_routing():
    student, teacher = (x.requires_grad_() for x in near_pair(2, 3, 20, 8))
    mask = torch.arange(20) < torch.tensor([[20], [7]])
    rows = relation_kl(student, teacher, mask=mask.long(), scale=0.7, reduction="none")
    assert dense.relative_error(rows, dense.attention_kl(student, student, teacher, teacher, mask, scale=0.7)) < 1e-5
    assert relation_kl(student, teacher, mask=mask, scale=0.7, reduction="sum") == rows.sum()
    mean = relation_kl(student, teacher, mask=mask, scale=0.7)
    assert mean == rows.sum() / (27 * 3)
    mean.backward()
    assert teacher.grad is None
    assert student.grad[1, :, 7:].count_nonzero() == 0
    assert relation_kl(student, teacher, mask=torch.zeros_like(mask)) == 0
    assert relation_kl(student[:, :0], teacher[:, :0]).requires_grad


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": torch.zeros(1, 2, 5, 8)}, "one shape"),
        ({"teacher": torch.zeros(1, 2, 4, 8, dtype=torch.long)}, "floating point"),
        ({"mask": torch.ones(4)}, r"\[batch, T\]"),
        ({"mask": torch.tensor([[0, 0, 0, -torch.inf]])}, "additive"),
        ({"mask": torch.zeros(1, 4)}, "additive"),
        ({"mask": torch.tensor([[1, 1, 0.5, 0]])}, "1 for real tokens"),
        ({"scale": torch.tensor(0.5, requires_grad=True)}, "scale gets no gradient"),
        ({"reduction": "average"}, "reduction"),
        ({"backend": "cuda"}, "backend"),
        ({"scale": -1.0}, "scale"),
        ({"backend": "triton", "teacher": torch.zeros(1, 2, 4, 8).double()}, "chunked"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        relation_kl(**{"student": torch.zeros(1, 2, 4, 8), "teacher": torch.zeros(1, 2, 4, 8)} | options)


def test_a_float_mask_is_checked_in_compiled_code_too():
    pair, mask = near_pair(1, 2, 9, 8), torch.arange(9)[None] < 6
    compiled = torch.compile(relation_kl, fullgraph=True, backend="aot_eager")
    assert compiled(*pair, mask=mask.float()) == relation_kl(*pair, mask=mask.float()) == relation_kl(*pair, mask=mask)
    with pytest.raises(ValueError, match="additive"):
        compiled(*pair, mask=mask.float().log())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bool, torch.long])
def test_a_bool_or_integer_mask_does_not_wait_for_the_gpu(dtype):
    pair = near_pair(1, 2, 70, 64, device="cuda", dtype=torch.bfloat16)
    mask = (torch.arange(70)[None] < 60).to("cuda", dtype)
    torch.cuda.set_sync_debug_mode("error")
    try:
        value_and_gradient(*pair, mask=mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_constant_tensor_serves_as_the_scale(kernel_device):
    pair = near_pair(1, 2, 70, 64, device=kernel_device, dtype=fast_dtype(kernel_device))
    found, expected = (value_and_gradient(*pair, scale=x, backend="triton") for x in (torch.tensor(0.25), 0.25))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_second_derivative_is_refused_and_the_first_is_not():
    student, teacher = near_pair(1, 2, 9, 8)
    (grad,) = torch.autograd.grad(relation_kl(student.requires_grad_(), teacher), student, create_graph=True)
    assert torch.equal(grad, value_and_gradient(student, teacher)[1])
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.functional.hvp(lambda x: relation_kl(x, teacher), student, teacher)


def test_compiled_code_takes_one_tensor_as_queries_and_keys():
    pair = near_pair(1, 2, 9, 8)
    compiled = torch.compile(lambda s, t: attention_kl(s, s, t, t), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(value_and_gradient(*pair, compiled), value_and_gradient(*pair))


@pytest.mark.parametrize("mask", [None, torch.arange(9)[None] < 6])
def test_the_teacher_and_the_mask_may_come_from_inference_mode(mask):
    student, teacher = near_pair(1, 2, 9, 8)
    expected = value_and_gradient(student, teacher, mask=mask)
    with torch.inference_mode():
        teacher, mask = teacher.clone(), None if mask is None else mask.clone()
    torch.testing.assert_close(value_and_gradient(student, teacher, mask=mask), expected, rtol=0, atol=0)


def test_key_heads_must_divide_query_heads():
    q, k = torch.zeros(1, 3, 4, 8), torch.zeros(1, 2, 4, 8)
    with pytest.raises(ValueError, match="divides"):
        attention_kl(q, k, q, k)


MEMORY_PROBE = """
import re, sys, torch
from pathlib import Path
from linearard_dist import relation_kl

def mib(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

def run(length):
    student = torch.randn(1, 1, length, 128).mul_(0.3).requires_grad_()
    relation_kl(student, 0.3 * torch.randn(1, 1, length, 128)).backward()

run(64)
assert not {"deepspeed", "ray", "transformers"} & sys.modules.keys()
before = mib("VmRSS")
for length in (8192, 16384, 32768):
    run(length)
    print(mib("VmHWM") - before)
"""


def test_chunked_memory_is_linear_and_the_import_is_light():
    short, middle, long = map(float, subprocess.check_output([sys.executable, "-c", MEMORY_PROBE]).split())
    assert long < 512
    assert middle < 2 * short
    assert long < 2 * middle


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "inputs"), [(64, 1.25), (128, 3.25)])  # the second has fp32 sums on Hopper
def test_triton_memory_is_linear(dim, inputs):
    peaks = []
    for length in (8192, 32768):
        pair = near_pair(1, 2, length, dim, device="cuda", dtype=torch.bfloat16)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        value_and_gradient(*pair)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= 4 * peaks[0] < inputs * pair[0].nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [True, False])
def test_more_than_two_to_the_31_elements(causal):
    student, teacher = (
        torch.randn(1040, 32, 512, 128, device="cuda", dtype=torch.bfloat16).mul_(0.3) for _ in range(2)
    )
    assert student.numel() > 2**31
    rows, grad = value_and_gradient(student, teacher, causal=causal, reduction="none")
    expected = value_and_gradient(student[-1:].clone(), teacher[-1:].clone(), causal=causal, reduction="none")
    torch.testing.assert_close((rows[-1:], grad[-1:]), expected, rtol=0, atol=0)

"""The kernels that the decoder uses on a GPU, against the PyTorch code that it uses on a CPU."""

import pytest
import torch

from linearard_dist.kernels import elementwise, grouped_attention, vocabulary
from linearard_dist.ops import attention
from linearard_dist.ops.elementwise import Angles, rotate, swiglu
from linearard_dist.ops.vocabulary import torch_losses
from tests.support import dense


@pytest.mark.parametrize(("head_dim", "half", "angle_rows"), [(64, 32, 1), (80, 10, 2)])
def test_rotation_and_its_gradient(kernel_device, head_dim, half, angle_rows):
    torch.manual_seed(0)
    x = torch.randn(2, 45, 3, 2 * head_dim)[..., :head_dim].transpose(1, 2).requires_grad_()
    angles, upstream = Angles(*torch.randn(2, angle_rows, 1, 45, half)), torch.randn(x.shape)
    expected = rotate(x, angles)
    moved = [tensor.to(kernel_device) for tensor in angles]
    torch.testing.assert_close(elementwise.rotate(x.detach().to(kernel_device), *moved, inverse=False).cpu(), expected)
    gradient = elementwise.rotate(upstream.to(kernel_device), *moved, inverse=True)
    torch.testing.assert_close(gradient.cpu(), torch.autograd.grad(expected, x, upstream)[0])


def test_swiglu_and_its_gradient(kernel_device):
    torch.manual_seed(0)
    gate, up, upstream = (torch.randn(3, 1001, requires_grad=True) for _ in range(3))
    expected = swiglu(gate, up)
    moved = [x.detach().to(kernel_device) for x in (gate, up, upstream)]
    torch.testing.assert_close(elementwise.swiglu(*moved[:2]).cpu(), expected)
    gradients = [gradient.cpu() for gradient in elementwise.swiglu_backward(*moved)]
    torch.testing.assert_close(gradients, list(torch.autograd.grad(expected, (gate, up), upstream)))


def test_a_repeated_launch_respects_alignment_and_dtype(kernel_device):
    torch.manual_seed(0)
    angles = Angles(*torch.randn(2, 1, 1, 32, 16))
    for offset, dtype in [(0, torch.float32), (0, torch.float32), (1, torch.float32), (0, torch.float16)] * 2:
        x = torch.randn(2048 + offset, device=kernel_device)[offset:].view(1, 2, 32, 32)
        up = torch.randn(x.shape, device=kernel_device, dtype=dtype)
        rotated = elementwise.rotate(x, *(part.to(kernel_device) for part in angles), inverse=False)
        torch.testing.assert_close(rotated.cpu(), rotate(x.cpu(), angles))
        torch.testing.assert_close(elementwise.swiglu(x, up).cpu(), swiglu(x.cpu(), up.cpu()))


@pytest.mark.parametrize("near", [1, 37, 150, 400])
@pytest.mark.parametrize("half", [False, True])
def test_grouped_attention(kernel_device, near, half, monkeypatch):
    torch.manual_seed(0)
    dtype = (torch.bfloat16 if kernel_device == "cuda" else torch.float16) if half else torch.float32
    length = 300 if half else 90
    q_near, q_far = torch.randn(2, 1, 2, length, 64).to(dtype)
    k_near, k_far, v = torch.randn(3, 1, 1, length, 64).to(dtype)
    distance = torch.arange(length)[:, None] - torch.arange(length)
    logits = torch.where(distance < near, q_near.double() @ k_near.double().mT, q_far.double() @ k_far.double().mT) / 8
    expected = logits.masked_fill(distance < 0, -torch.inf).softmax(-1) @ v.double()

    tolerance = 5e-3 if half else 1e-5
    result = grouped_attention.forward(*(x.to(kernel_device) for x in (q_near, k_near, q_far, k_far, v)), near)
    assert dense.relative_error(result.cpu(), expected) < tolerance
    monkeypatch.setattr(attention, "BLOCK_ELEMENTS", 1)
    assert (
        dense.relative_error(attention.grouped_attention(q_near, q_far, k_near, k_far, v, near=near), expected)
        < tolerance
    )


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 80, 128])
def test_grouped_attention_on_the_fastest_kernel(head_dim):
    torch.manual_seed(0)
    for length, near in [(1, 1), (300, 37), (1024, 256), (1300, 1), (1300, 400), (1300, 2000)]:
        queries = torch.randn(2, 2, length, 6, head_dim).bfloat16().transpose(2, 3)
        keys_and_values = torch.randn(3, 2, length, 2, head_dim).bfloat16().transpose(2, 3)
        expected = attention.grouped_attention(*queries.float(), *keys_and_values.float(), near=near)
        result = attention.grouped_attention(*queries.cuda(), *keys_and_values.cuda(), near=near)
        assert dense.relative_error(result.cpu(), expected.double()) < 5e-3, (length, near)


@pytest.mark.parametrize(("lm", "logit", "masked"), [(1, 0, False), (0, 2.0, False), (0.5, 3.0, True)])
@pytest.mark.parametrize("half", [False, True])
def test_vocabulary_losses(kernel_device, lm, logit, masked, half):
    torch.manual_seed(0)
    dtype = (torch.bfloat16 if kernel_device == "cuda" else torch.float16) if half else torch.float32
    size = 2 * vocabulary.BLOCK + 37
    student, teacher = (50 + 4 * torch.randn(2, 5, size)).to(dtype)
    labels = (torch.tensor([0, 7, vocabulary.BLOCK, 5000, size - 1]), torch.rand(5)) if lm else (None, None)
    tensors = student, teacher if logit else None, *labels, torch.arange(5) != 2 if masked else None
    sums, grad = vocabulary.losses(*(x if x is None else x.to(kernel_device) for x in tensors), lm, logit)
    expected_sums, expected_grad = torch_losses(*tensors, lm, logit)
    torch.testing.assert_close(sums.cpu(), expected_sums, rtol=1e-5, atol=0)
    assert dense.relative_error(grad.cpu(), expected_grad.double()) < (5e-3 if half else 1e-5)

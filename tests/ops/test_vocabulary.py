import pytest
import torch

from linearard_dist.ops import vocabulary
from tests.support import dense


@pytest.mark.parametrize(("lm", "logit"), [(1.5, 0), (0, 2.0), (0.5, 3.0)])
def test_tiled_losses_match_dense_ones_and_hold_no_full_logits(lm, logit, monkeypatch):
    monkeypatch.setitem(vocabulary.TILE_ELEMENTS, "cpu", 16 * 90)
    torch.manual_seed(0)
    hidden, weight = torch.randn(101, 8, requires_grad=True), torch.randn(90, 8, requires_grad=True)
    teacher, labels = (torch.randn(101, 8), torch.randn(90, 8)), (torch.randint(90, (101,)), torch.rand(101))
    log_p = (hidden @ weight.T).double().log_softmax(-1)
    log_target = (teacher[0] @ teacher[1].T).double().log_softmax(-1)
    entropy = -(log_p[range(101), labels[0]] * labels[1]).sum() * bool(lm)
    divergence = (log_target.exp() * (log_target - log_p)).sum() * bool(logit)
    expected = (lm * entropy + logit * divergence, entropy, divergence)

    with dense.largest_tensor() as largest:
        found = vocabulary.vocabulary_loss(
            hidden, weight, labels=labels if lm else None, teacher=teacher if logit else None, lm=lm, logit=logit
        )
        grads = torch.autograd.grad(0.3 * found[0], (hidden, weight))
    assert largest[0] == 16 * 90
    for value, reference in zip(
        (*found, *grads), (*expected, *torch.autograd.grad(0.3 * expected[0], (hidden, weight))), strict=True
    ):
        assert dense.relative_error(value, reference.double()) < 1e-5


@pytest.mark.parametrize(("vocab_size", "rows"), [(49_152, 1408), (128_256, 512), (262_208, 256), (2**20, 64)])
def test_a_tile_has_the_nearest_round_number_of_rows(vocab_size, rows):
    assert vocabulary.tile_rows(vocab_size, "cuda") == rows

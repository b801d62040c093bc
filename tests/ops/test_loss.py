import pytest
import torch
import torch.nn.functional as F

from modeling.ops.loss import entry as op

from .compare import DEVICE, TOLERANCE, assert_close, compare, using

BACKENDS = ["torch", "triton"]


def loss_inputs(tokens, width, vocabulary, dtype=torch.float32):
    labels = torch.randint(vocabulary, (tokens,), device=DEVICE)
    labels[0], labels[1], labels[2::5] = 0, vocabulary - 1, -100
    hidden = torch.randn(tokens, 2 * width, device=DEVICE).to(dtype)[:, :width]
    return {
        "hidden": hidden,
        "weight": (torch.randn(vocabulary, width, device=DEVICE) / width**0.5).to(dtype),
        "labels": labels,
    }


def check_loss(backend, inputs):
    tolerance = TOLERANCE[inputs["hidden"].dtype]
    loss = compare(op, backend, lambda **t: op.linear_cross_entropy(**t, logit_scale=1.7), inputs, tolerance=tolerance)
    assert loss.dtype == torch.float32


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
def test_is_cross_entropy_with_any_ignore_index(backend):
    t = loss_inputs(6, 8, 11)
    t["labels"].clamp_(min=0)
    with using(op, backend):
        got = op.linear_cross_entropy(**t, logit_scale=0.5, ignore_index=0)
    want = F.cross_entropy(t["hidden"] @ t["weight"].T / 2, t["labels"], ignore_index=0, reduction="sum")
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("vocabulary, dtype", [(9001, torch.float32), (50, torch.float16)])
def test_in_chunks(backend, vocabulary, dtype, monkeypatch):
    monkeypatch.setattr(op, "KERNEL_CHUNK", 3 * vocabulary)
    monkeypatch.setattr(op, "TORCH_CHUNK", 3 * vocabulary)
    check_loss(backend, loss_inputs(8, 16, vocabulary, dtype))


@pytest.mark.parametrize("backend", BACKENDS)
def test_tiny_probabilities_survive_float16(backend):
    t = loss_inputs(2, 16, 300)
    t["weight"][0] = 20 * t["hidden"][0] / t["hidden"][0].square().sum()  # the other tokens get about 2e-9 each
    t["labels"][1] = -100
    weight = t["weight"].requires_grad_()
    with using(op, backend), torch.autocast(DEVICE.type, torch.float16):
        loss = op.linear_cross_entropy(**t)
    plain = F.cross_entropy(t["hidden"] @ weight.T, t["labels"], reduction="sum")
    got, want = (torch.autograd.grad(x * 65536, weight)[0][1:] for x in (loss, plain))
    assert_close("gradient", got, want, 2e-2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_frozen_head_keeps_no_gradient_and_backward_repeats(backend):
    t = loss_inputs(4, 8, 30)
    t["hidden"].requires_grad_()
    with using(op, backend):
        loss = op.linear_cross_entropy(**t)
    assert [s.shape for s in loss.grad_fn.saved_tensors if s is not None] == [(4, 8)]
    once, twice = (torch.autograd.grad(loss * factor, t["hidden"], retain_graph=True)[0] for factor in (3, 6))
    torch.testing.assert_close(2 * once, twice)


@pytest.mark.parametrize("tokens", [0, 3])
def test_nothing_to_learn(tokens):
    weight = torch.randn(5, 4, requires_grad=True)
    loss = op.linear_cross_entropy(torch.randn(tokens, 4), weight, torch.full((tokens,), -100))
    loss.backward()
    assert loss == 0 and not weight.grad.any()


@pytest.mark.parametrize("label", [5, -1])
def test_refuses_a_label_outside_the_vocabulary(label):
    with pytest.raises(ValueError, match="outside the vocabulary"):
        op.linear_cross_entropy(torch.ones(2, 4), torch.ones(5, 4), torch.tensor([0, label]))

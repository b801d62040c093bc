import pytest
import torch
from torch.utils.checkpoint import checkpoint

from modeling.layers.mamba2 import Mamba2
from modeling.ops.segments import Segments
from modeling.state.padded_batch import PaddedBatch

from .compare import DEVICE, assert_close


@pytest.mark.parametrize("case", ["plain", "checkpointed", "read twice", "replaced"])
def test_gradients_of_pieces_are_joined_only_if_no_kernel_wrote_them_in_place(case, monkeypatch):
    mixer = Mamba2(
        0, 6, 2, 4, 2, 3, 4, conv_bias=True, bias=False, activation="silu", eps=1e-2, dt_limit=(0.0, 9.0),
        dt_init=(1e-3, 0.1, 1e-4),
    ).to(DEVICE)  # fmt: skip
    for weight in mixer.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    x = torch.randn(2, 3, 6, device=DEVICE, requires_grad=True)
    batch = PaddedBatch(Segments(2, 3), x.dtype, DEVICE)

    def hook(conv, args, y):
        if case == "read twice":
            return y + conv.forward(*args)
        if case == "replaced":
            args[0].register_hook(lambda grad: 2 * grad)

    mixer.conv1d.register_forward_hook(hook)
    joined, cat = [], torch.cat

    def gradients(backend):
        monkeypatch.setenv("HYBRIDLM_BACKEND", backend)
        y = checkpoint(mixer, x, batch, use_reentrant=False) if case == "checkpointed" else mixer(x, batch)
        return torch.autograd.grad(y.sin().sum(), [x, *mixer.parameters()])

    want = gradients("reference")
    monkeypatch.setattr(torch, "cat", lambda *args, **options: joined.append(True) or cat(*args, **options))
    for got, expected in zip(gradients("triton"), want):
        assert_close("gradient", got, expected, 1e-4)
    assert len(joined) == (case in ("read twice", "replaced"))

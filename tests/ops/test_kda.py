import pytest
import torch
import torch.nn.functional as F

from modeling.ops.kda import dense as op
from modeling.ops.kda import torch_form as kda_torch
from modeling.ops.segments import Segments

from .compare import DEVICE, LAYOUTS, TOLERANCE, assert_close, compare, make_segments, using


def kda_inputs(rows, time, heads, size, dtype=torch.float32, decay="usual", state=True):
    q, k, v, gate = torch.randn(rows, time, 4, heads, size, device=DEVICE).to(dtype).unbind(2)
    dt_bias = torch.randn(heads * size, device=DEVICE) + {"slow": -12, "usual": -4, "strong": 0}[decay]
    return {
        "q": q,
        "k": k,
        "v": v,
        "gate": gate * 8 if decay == "strong" else gate,
        "beta": torch.randn(rows, time, 2 * heads, device=DEVICE).to(dtype)[..., :heads],
        "A_log": torch.linspace(0, 2.7, heads, device=DEVICE),
        "dt_bias": dt_bias,
        "state": torch.randn(rows, heads, size, size, device=DEVICE) if state else None,
    }


def check_kda(backend, inputs, layout, lower_bound=None, keep_state=True, tolerance=None):
    segments = make_segments(layout, *inputs["q"].shape[:2])

    def call(**tensors):
        return op.kda_dense(**tensors, segments=segments, lower_bound=lower_bound, keep_state=keep_state)

    if backend == "triton":  # forward only
        with using(op, backend):
            o, state = call(**inputs)
        want, want_state = call(**{name: t if t is None else t.double() for name, t in inputs.items()})
        real = slice(None) if segments.real is None else segments.real
        assert o.isfinite().all()
        assert_close("o", o[real], want[real], TOLERANCE[o.dtype])
        if keep_state:
            assert_close("state", state, want_state, 1e-4)
    else:
        o, state = compare(op, backend, call, inputs, segments, tolerance)
    assert o.dtype == inputs["v"].dtype
    assert state.dtype == torch.float32 and state.is_contiguous() if keep_state else state is None


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_reference_is_the_recurrence(lower_bound):
    t = {name: x.double() for name, x in kda_inputs(1, 6, 2, 4).items()}
    with using(op, "reference"):
        o, final = op.kda_dense(**t, segments=Segments(1, 6), lower_bound=lower_bound, keep_state=True)
    for h in range(2):
        S, A = t["state"][0, h], t["A_log"][h].exp()
        for i in range(6):
            q, k, v, gate, beta = (t[name][0, i, h] for name in ("q", "k", "v", "gate", "beta"))
            q, k, a = q / (q @ q + 1e-6).sqrt() / 2, k / (k @ k + 1e-6).sqrt(), gate + t["dt_bias"].view(2, 4)[h]
            S = (-A * F.softplus(a) if lower_bound is None else -5 * (A * a).sigmoid()).exp()[:, None] * S
            S = S + torch.outer(k, beta.sigmoid() * (v - S.T @ k))
            torch.testing.assert_close(o[0, i, h], S.T @ q)
        torch.testing.assert_close(final[0, h], S)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("decay, lower_bound", [("slow", None), ("usual", None), ("strong", None), ("strong", -5.0)])
def test_torch(layout, decay, lower_bound, monkeypatch):
    monkeypatch.setattr(kda_torch, "CPU_SLAB", 64 * 3 * 2 * 8)
    monkeypatch.setattr(kda_torch, "GPU_SLAB", 64 * 3 * 2 * 8)
    check_kda("torch", kda_inputs(3, 77, 2, 8, decay=decay), layout, lower_bound)


@pytest.mark.parametrize("time", [1, 2, 5, 32])
def test_torch_short_in_half_precision_under_autocast(time):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check_kda("torch", kda_inputs(3, time, 2, 6, torch.bfloat16, state=time != 5), "padded", keep_state=time != 2)


@pytest.mark.parametrize(
    "layout, decay, lower_bound",
    [("plain", "slow", None), ("padded", "strong", None), ("packed", "usual", -5.0), ("both", "usual", None)],
)
def test_triton(layout, decay, lower_bound):
    check_kda("triton", kda_inputs(3, 7, 2, 12, decay=decay), layout, lower_bound)


def test_triton_without_states():
    check_kda("triton", kda_inputs(1, 3, 2, 8, torch.float16, state=False), "plain", keep_state=False)


def test_a_packed_document_starts_afresh():
    inputs = kda_inputs(1, 9, 2, 4)
    documents = (torch.arange(9, device=DEVICE) >= 4).int()[None]
    o, state = op.kda_dense(**inputs, segments=Segments(1, 9, None, documents), keep_state=True)
    second = {name: t[:, 4:] if t.dim() > 1 else t for name, t in inputs.items() if name != "state"}
    torch.testing.assert_close((o[:, 4:], state), op.kda_dense(**second, segments=Segments(1, 5), keep_state=True))


def test_one_token_traces_whole_and_an_empty_row_keeps_its_state():
    inputs = kda_inputs(2, 1, 2, 4)
    inputs |= {"segments": Segments(2, 1, torch.tensor([1, 0], dtype=torch.int32, device=DEVICE)), "keep_state": True}
    o, state = torch.compile(op.kda_dense, fullgraph=True, backend="eager")(**inputs)
    want, want_state = op.kda_dense(**inputs)
    torch.testing.assert_close((o[0], state), (want[0], want_state))
    assert torch.equal(state[1], inputs["state"][1])


def test_refuses_wrong_shapes():
    with pytest.raises(ValueError, match=r"A_log has shape \(4,\).* needs \(2,\)"):
        op.kda_dense(**kda_inputs(1, 2, 2, 4) | {"A_log": torch.ones(4)}, segments=Segments(1, 2))


@pytest.mark.parametrize("layout, lower_bound", [("padded", None), ("packed", None), ("both", -5.0)])
def test_what_fla_is_given(layout, lower_bound, monkeypatch):
    """fla's kernels need a GPU, so the reference takes their place, one sequence at a time."""
    pytest.importorskip("fla")
    from modeling.ops.kda import package as kda_package

    def chunk_kda(*inputs, A_log, dt_bias, lower_bound, initial_state, cu_seqlens=None, **flags):
        sizes = [inputs[0].shape[1]] * len(inputs[0]) if cu_seqlens is None else cu_seqlens.diff().tolist()
        sequences = zip(initial_state[:, None], *(t.flatten(0, 1)[None].split(sizes, 1) for t in inputs), strict=True)
        results = [
            op.kda_reference(*t, A_log, dt_bias, Segments(*t[0].shape[:2]), s, lower_bound) for s, *t in sequences
        ]
        return torch.cat([o for o, _ in results], 1).view(inputs[0].shape), torch.cat([s for _, s in results])

    monkeypatch.setattr(kda_package, "chunk_kda", chunk_kda)
    monkeypatch.setattr(
        op, "choose", lambda _, like, **flags: "reference" if like.dtype == torch.float64 else "package"
    )
    check_kda("package", kda_inputs(3, 9, 2, 4), layout, lower_bound)


def test_every_setting_names_a_tuned_kernel_of_fla():
    pytest.importorskip("fla")
    import modeling.ops.kda.package  # noqa: F401
    from modeling.compat import fla

    assert {name for name, _ in fla.tuned_kernels()} == set(fla.SETTINGS)


def test_the_torch_form_keeps_little_more_than_its_inputs_for_a_short_sample():
    inputs, kept = kda_inputs(1, 64, 2, 32), {}
    for tensor in inputs.values():
        if tensor is not None:
            tensor.requires_grad_()

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), using(op, "torch"):
        op.kda_dense(**inputs, segments=make_segments("plain", 1, 64))
    assert 0 < sum(kept.values()) < 6 * inputs["q"].nbytes

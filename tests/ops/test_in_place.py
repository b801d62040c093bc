"""Each in-place kernel against its float64 reference, over several mixed passes on a pool that is full of NaN."""

import numpy as np
import pytest
import torch
from torch import nn

from modeling.layers.conv import CausalConv
from modeling.layers.norm import Norm
from modeling.ops.access import LOG_PERIOD, MAX_VERIFIED
from modeling.ops.attention import entry as attention
from modeling.ops.attention import past as past_module
from modeling.ops.attention import prefill as prefill_module
from modeling.ops.conv.entry import causal_conv
from modeling.ops.kda.entry import kda
from modeling.ops.scan.entry import selective_scan
from modeling.ops.segments import Segments
from modeling.ops.selection import Selection
from modeling.ops.ssd.entry import ssd
from modeling.ops.transfer import upload
from modeling.phi4flash.modeling_phi4flash import Difference
from modeling.runtime.buckets import padded
from modeling.runtime.runner import ForwardOutput, ModelRunner
from modeling.state.flat_batch import FlatBatch, ForwardBatch, Gatherer, write_metadata
from modeling.state.padded_batch import PaddedBatch
from modeling.state.pool import StatePool
from modeling.state.specs import KeyValueSpec, RecurrentSpec

from ..tiny import using
from .compare import DEVICE, TOLERANCE, assert_close

# Each pass: the sequences that decode, then the others with their counts, and whether it is padded to a bucket.
PASSES = [
    ([], {0: 70, 1: 2, 2: 0}, True),
    ([2, 1], {}, True),
    ([0], {2: 35}, False),
    ([2, 0], {1: 1}, True),
    ([1], {0: 3}, False),
]
LONG_DECODE = [([0], {}, True)] * (LOG_PERIOD + 1)
# On a GPU the sizes are the published ones too.
DTYPES = [torch.float32, *([torch.bfloat16, torch.float16] if DEVICE.type == "cuda" else [])]
WIDE = DEVICE.type == "cuda"
# Short turns after so many tokens that their keys are divided into parts.
TURNS = [([], {0: 900 if WIDE else 140, 1: 1, 2: 1}, False), ([1], {0: 9, 2: 3}, True), ([], {0: 2}, False)]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@torch.no_grad()
def check(spec, shapes, call, dtype, weights=None, passes=PASSES, drafts=0):
    """`call(weights, state, *inputs)` takes inputs of (1, tokens, *shape). A last pass verifies `drafts` tokens."""
    passes = [*passes, *[([], dict.fromkeys(range(3), drafts), None)] * bool(drafts)]
    weights = (nn.Module() if weights is None else weights).to(DEVICE, dtype)
    lengths = [sum((i in steps) + prompts.get(i, 0) for steps, prompts, _ in passes) for i in range(3)]
    inputs = [[torch.randn(1, length, *shape, device=DEVICE).to(dtype) for shape in shapes] for length in lengths]

    def state(batch):
        return batch.key_value(0, spec) if isinstance(spec, KeyValueSpec) else batch.recurrent(0, spec)

    pool, got = StatePool({0: spec}), [[] for _ in lengths]
    sequences = pool.add(4)[:0:-1]  # a slot is not the row
    for table in pool.tables.values():
        table.resize(pages=8)
    pool.addresses(dtype, inputs[0][0].device, {})
    for column in range(5):
        if (stored := pool.stored(0, column)) is not None:
            stored.fill_(torch.nan)
    for steps, prompts, bucket in passes:
        order, counts = [*steps, *prompts], [1] * len(steps) + list(prompts.values())
        chosen, device = [sequences[i] for i in order], inputs[0][0].device
        forward = ForwardBatch(pool, chosen, counts, len(order if bucket is None else steps), verifies=bucket is None)
        shape = padded(forward.shape, 3) if bucket else forward.shape
        pieces = [[x[:, sequences[i].length :][:, :count] for x in inputs[i]] for i, count in zip(order, counts)]
        spare = [x.new_full((1, shape.tokens - sum(counts), *x.shape[2:]), torch.nan) for x in inputs[0]]
        pool.reserve(chosen, counts)
        tables = pool.addresses(dtype, device, {})
        if forward.verifies:
            tables = np.stack([tables, pool.pending.addresses(shape.tokens, inputs[0][0], {})])
        plan = upload(write_metadata(shape, tables, forward), device)
        gather = None if bucket or not shape.prefills else Gatherer(forward, inputs[0][0])
        batch = FlatBatch(plan, shape, 1, dtype, gather)
        with using("triton"):
            y = call(weights, state(batch), *(torch.cat(parts, 1) for parts in zip(*pieces, spare)))
        ModelRunner.commit(ForwardOutput(forward, y[0], [], in_place=True))
        for i, part in zip(order, y[:, : sum(counts)].split(counts, 1)):
            got[i].append(part)
    weights.double()
    for i, length in enumerate(lengths):
        with using("reference"):
            batch = PaddedBatch(Segments(1, length), torch.float64, DEVICE)
            want = call(weights, state(batch), *(x.double() for x in inputs[i]))
        assert_close(f"sequence {i}", torch.cat(got[i], 1), want, TOLERANCE[dtype])


def parameters(**shapes):
    module = nn.Module()
    for name, shape in shapes.items():
        scale = 0.5 if name != "A_log" else 1.0
        module.register_parameter(name, nn.Parameter(scale * torch.randn(shape) - 2 * (name == "A_log")))
    return module


@each_dtype
@pytest.mark.parametrize("width, gaps", [(4, False), (2, True)])
def test_conv(width, gaps, dtype):
    def call(w, state, x):
        return causal_conv(x[..., :16] if gaps else x.flatten(2), w.weight, None if gaps else w.bias, state, 0, True)

    channels = 48 if gaps else 300
    weights = parameters(weight=(channels, width), bias=channels)
    check(RecurrentSpec((4,), channels, width), [(3, 32 if gaps else 100)], call, dtype, weights)


@each_dtype
@pytest.mark.parametrize("normed", [False, True])
def test_scan(normed, dtype):
    channels, size, rank = (5120, 16, 160) if WIDE else (24, 4, 6)
    weights = parameters(A_log=(channels, size), D=channels, r=rank, B=size, C=size)
    weights.dt_proj = nn.Linear(rank, channels)

    def call(w, state, x, projected, z):
        selection = Selection(projected, (rank, size, size), w.dt_proj, (w.r, w.B, w.C) if normed else (), 1e-6)
        return selective_scan(x, selection, w.A_log, w.D, state, z if normed else None)

    shapes = [(channels,), (rank + 2 * size,), (channels,)]
    check(RecurrentSpec((channels, size), 4, 2), shapes, call, dtype, weights, drafts=3)


@each_dtype
def test_ssd_across_a_fold_of_its_log(dtype):
    heads, head_dim, groups, size = (32, 80, 8, 128) if WIDE else (4, 8, 2, 12)
    weights = parameters(A_log=heads, D=heads, dt_bias=heads)

    def call(w, state, x, dt, B, C):
        return ssd(x, (dt, B, C), w.A_log, w.D, w.dt_bias, state, dt_limit=(0.1, 2.0))

    shapes = [(heads, head_dim), (heads,), (groups, size), (groups, size)]
    passes = [*PASSES[:3], *LONG_DECODE, *PASSES[3:]]
    check(RecurrentSpec((heads, head_dim, size), 4, 2, groups=groups), shapes, call, dtype, weights, passes, drafts=5)


@each_dtype
def test_ssd_over_drafts_keeps_a_slow_decay_that_follows_a_strong_one(dtype):
    """A step is either about 1e-3 or about 1e4, and the input is the smaller for it."""
    heads, head_dim, size = 2, 40, 16

    def call(w, state, x, dt, B, C):
        strong = dt > 1
        x = x * torch.where(strong, 2.0**-13, 2.0**10).to(x)[..., None]
        return ssd(x, (torch.where(strong, 8192.0, -7.0).to(x), B, C), w.A_log + 2, w.D / 2**10, w.dt_bias, state)

    shapes = [(heads, head_dim), (heads,), (1, size), (1, size)]
    weights = parameters(A_log=heads, D=heads, dt_bias=heads)
    check(RecurrentSpec((heads, head_dim, size), 4, 2, groups=1), shapes, call, dtype, weights, [], MAX_VERIFIED)


@each_dtype
def test_ssd_that_derives_its_selection(dtype):
    heads, head_dim, size, rank = (32, 128, 64, 128) if WIDE else (2, 16, 8, 6)
    weights = parameters(A_log=heads, D=heads, dt_bias=heads, B=size, C=size, r=rank)
    weights.dt_proj = nn.Linear(rank, heads, bias=False)

    def call(w, state, x, projected, z):
        selection = Selection(projected, (size, size, rank), w.dt_proj, (w.B, w.C, w.r), 1e-6, rank_last=True)
        return ssd(x, selection, w.A_log, w.D, w.dt_bias, state, z=z[..., :head_dim])

    shapes = [(heads, head_dim), (2 * size + rank,), (heads, 2 * head_dim)]
    check(RecurrentSpec((heads, head_dim, size), 4, 2, groups=1), shapes, call, dtype, weights, drafts=2)


@each_dtype
@pytest.mark.parametrize("lower_bound, rate", [(None, 0.0), (None, 6.0), (-5.0, 0.0)])
def test_kda(lower_bound, rate, dtype, monkeypatch):
    """At the higher rate most channels forget everything within one token."""
    if not WIDE:
        monkeypatch.setattr("modeling.ops.kda.step.BLOCK", 8)
    heads, size = (4, 128 if dtype != torch.float32 else 32) if WIDE else (1, 12)
    weights = parameters(A_log=heads, dt_bias=heads * size)
    weights.convs = nn.ModuleList(CausalConv(heads * size, 4, bias=False) for _ in range(3))
    weights.norm = Norm(size, 1e-5)
    for module in (*weights.convs, weights.norm):
        module.initialise(1.0)

    def call(w, state, q, k, v, decay, gate, beta):
        return kda((q, k, v), w.convs, decay, beta, gate, w.A_log + rate, w.dt_bias, w.norm, state, lower_bound)

    spec = RecurrentSpec((heads, size, size), heads * size, 4, convs=3)
    check(spec, [*[(heads * size,)] * 5, (heads,)], call, dtype, weights)


@each_dtype
@pytest.mark.parametrize("window, passes", [(None, PASSES), (5, PASSES), (66, PASSES), (None, TURNS), (150, TURNS)])
def test_attention(window, passes, dtype, monkeypatch):
    if passes is TURNS and not WIDE:
        monkeypatch.setattr(prefill_module, "processors", lambda device: 16)
    heads, kv_heads, size = (20, 4, 128) if WIDE else (6, 2, 12)

    def call(w, state, q, k, v):
        return attention.attention(
            q, *attention.visible(k, v, state), state, attention.Settings(size**-0.5, 0.0, "sdpa")
        )

    shapes = [(heads, size), (kv_heads, size), (kv_heads, size)]
    check(KeyValueSpec(2 * kv_heads * size, window), shapes, call, dtype, passes=passes)


def attend_in_torch(q, k, v, scale, *, causal, log_sums):
    assert log_sums and not causal
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)


@each_dtype
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_a_long_past_is_attended_in_calls_of_few_shapes(kv_heads, dtype, monkeypatch):
    """The first sequence's past is too short, and the last one's second chunk would repeat too many queries."""
    heads, size, tile = (32, 128, 128) if WIDE else (4, 16, 4)
    shapes, attend = [], past_module.cudnn_attention
    if not WIDE or dtype == torch.float32 or torch.cuda.get_device_capability() < (9, 0):
        attend = attend_in_torch
        monkeypatch.setattr(past_module, "cudnn_serves", lambda *_, causal: True)

    def noted(q, k, *arguments, **options):
        shapes.append((q.shape[2], k.shape[2]))
        return attend(q, k, *arguments, **options)

    def call(w, state, q, k, v):
        settings = attention.Settings(size**-0.5, 0.0, "sdpa")
        return attention.attention(3 * q, *attention.visible(k, v, state), state, settings)

    sizes = {"LEAST_PAST": 8 * tile, "LEAST_CHUNK": tile, "TILE": tile, "processors": lambda _: 2 * heads}
    for name, value in {**sizes, "cudnn_attention": noted}.items():
        monkeypatch.setattr(past_module, name, value)
    passes = [
        ([], {0: 5, 1: 9 * tile + 3, 2: 8 * tile}, False),
        ([], {0: 4 * tile, 1: 4 * tile - 1, 2: 2 * tile}, False),
        ([0], {2: 2 * tile + 1, 1: 2 * tile}, False),
    ]
    inputs = [(heads, size), (kv_heads, size), (kv_heads, size)]
    check(KeyValueSpec(2 * kv_heads * size), inputs, call, dtype, passes=passes)
    assert shapes == [(2 * tile, keys * tile) for keys in (9, 9, 8, 13)]


@each_dtype
def test_differential_attention(dtype):
    heads, pairs, size = (40, 10, 64) if WIDE else (4, 1, 8)
    difference = Difference(3, size)
    difference.initialise(1.0)
    difference.subln.initialise(1.0)

    def call(w, state, q, k, v):
        settings = attention.Settings(size**-0.5, 0.0, "sdpa")
        return attention.differential_attention(q, *attention.visible(k, v, state), w, state, settings)

    shapes = [(heads, size), (pairs, 2 * size), (pairs, 2 * size)]
    check(KeyValueSpec(4 * pairs * size, 9), shapes, call, dtype, difference)


@each_dtype
@pytest.mark.parametrize("wrapped", [False, True])
def test_latent_attention_absorbed_and_expanded(wrapped, dtype):
    heads, rank, nope, rope, value = (32, 512, 128, 64, 128) if WIDE and dtype != torch.float32 else (2, 24, 16, 8, 12)
    kind = type("Wrapped", (nn.Linear,), {}) if wrapped else nn.Linear

    def call(kv_b_proj, state, q, latent, k_rope):
        settings = attention.Settings((nope + rope) ** -0.5, 0.0, "sdpa")
        return attention.latent_attention(q, latent, k_rope, kv_b_proj, state, settings)

    shapes = [(heads, nope + rope), (rank,), (rope,)]
    check(KeyValueSpec(rank + rope), shapes, call, dtype, kind(rank, heads * (nope + value), bias=wrapped))

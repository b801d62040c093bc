"""Runs each kind of kernel on small inputs and compares it with torch, before a newer Triton is relied on."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from .activation.entry import Activation, activate
from .backends import TRIAL_BACKEND, interpreting
from .conv.dense import conv_dense
from .experts.entry import experts
from .kda.dense import kda_dense
from .linear.entry import project
from .linear.formats import FLOAT8, FP8
from .linear.quantised import quantised_linear
from .linear.weight import quantised_weight
from .loss.entry import linear_cross_entropy
from .norm.entry import norm
from .routing.entry import route
from .routing.torch_form import Routing
from .sampling.entry import sample
from .sampling.settings import Needs, pack_settings
from .scan.dense import scan_dense
from .segments import Segments
from .ssd.dense import ssd_dense

Case = tuple[str, Callable[..., Tensor], list[tuple[int, ...]]]  # a name, an operation and its inputs' shapes
_TOLERANCE = 0.1  # relative: far above bfloat16's noise, and far below the error of a miscompiled kernel
_WIDTH, _STATE, _EXPERTS = 32, 16, 4


def _cases(time: int, device: torch.device) -> Iterator[Case]:
    segments, relu2, routing = Segments(1, time), Activation("relu2"), Routing(2, True, True, 1, 1, True, 1.0)
    x, head, group = (1, time, _WIDTH), (1, time, 1, _WIDTH), (1, time, 1, _STATE)
    chosen = torch.arange(2 * time, device=device).view(time, 2) % _EXPERTS
    stack, labels = (_EXPERTS, _WIDTH, _WIDTH), chosen[:, 0].contiguous()

    def routed(x: Tensor, weight: Tensor) -> Tensor:
        return route(x, weight, None, routing)[1].square().sum(-1)

    def mixed(x: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return experts(x, chosen, weights.float(), up, down, relu2, gated=False)

    def projected(x: Tensor, weight: Tensor) -> Tensor:
        linear = nn.Linear(_WIDTH, _WIDTH, bias=False, device="meta")
        linear.weight = nn.Parameter(weight, requires_grad=False)
        return project(x, linear)

    def in_fp8(x: Tensor, weight: Tensor) -> Tensor:
        return quantised_linear(x, quantised_weight(FP8, weight.detach().to(FLOAT8), torch.ones((), device=device)))

    def likeliest(scores: Tensor) -> Tensor:
        settings = torch.tensor([[*pack_settings(0.7, 8, 0.9, 0.0, 0), 0]], dtype=torch.int32, device=device)
        logprobs = sample(scores, settings, Needs(True, True, True, 2)).logprobs
        assert logprobs is not None
        return logprobs[:, 1:]

    def dense(operation: Callable[..., tuple[Tensor, Tensor | None]]) -> Callable[..., Tensor]:
        return lambda *inputs: operation(*inputs, segments)[0]

    yield "norm", lambda x, weight: norm(x, weight, 1e-5), [x, (_WIDTH,)]
    yield "activation", lambda x, up: activate(x, up, Activation("silu")), [x, x]
    yield "conv", dense(conv_dense), [x, (_WIDTH, 4), (_WIDTH,)]
    yield "scan", dense(scan_dense), [x, x, (_WIDTH, _STATE), (1, time, _STATE), (1, time, _STATE), (_WIDTH,)]
    yield "ssd", dense(ssd_dense), [head, (1, time, 1), (1,), group, group, (1,), (1,)]
    yield "kda", dense(kda_dense), [head, head, head, head, (1, time, 1), (1,), (_WIDTH,)]
    yield "router", routed, [x, (_EXPERTS, _WIDTH)]
    yield "experts", mixed, [(time, _WIDTH), (time, 2), stack, stack]
    yield "loss", lambda x, weight: linear_cross_entropy(x, weight, labels), [(time, _WIDTH), (_WIDTH, _WIDTH)]
    yield "projection", projected, [x, (_WIDTH, _WIDTH)]
    yield "FP8", in_fp8, [x, (_WIDTH, _WIDTH)]
    if time == 1:  # sampling has no backward pass
        yield "sampling", likeliest, [(1, _WIDTH)]


def _results(backend: str, case: Case, device: torch.device, training: bool) -> list[Tensor]:
    """The output, and in training the first input's gradient."""
    TRIAL_BACKEND.set(backend)
    (_, operation, shapes), generator = case, torch.Generator().manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32  # Triton's interpreter has no bfloat16
    inputs = [torch.randn(shape, generator=generator).div_(2).to(device, dtype) for shape in shapes]
    inputs = [inputs[0].requires_grad_(training), *(nn.Parameter(each, training) for each in inputs[1:])]
    with torch.set_grad_enabled(training), torch.autograd.set_multithreading_enabled(False):
        output = operation(*inputs).float()
        return [output, *torch.autograd.grad(output.square().sum(), inputs[:1])] if training else [output]


def _compare(device: torch.device) -> None:
    for time, training in ((1, False), (20, True)):
        for case in _cases(time, device):
            ours, plain = (_results(backend, case, device, training) for backend in ("triton", "torch"))
            for got, want in zip(ours, plain):
                if not (got.float() - want.float()).norm() <= _TOLERANCE * want.float().norm():
                    raise ArithmeticError(f"the {case[0]} kernel's result differs from torch's")


def try_kernels() -> None:
    """Raises if a kernel fails. A thread of its own is free of the caller's autocast, modes and default device."""
    device = torch.device("cpu") if interpreting() else torch.device("cuda", torch.cuda.current_device())
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_compare, device).result()

"""Compiles side by side, before a model's first pass, every kernel that a later shape could need."""

import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..compat.torch_modules import tensors
from ..layers.mixed_experts import MixedExperts
from ..ops.backends import has_kernels
from ..ops.copy.entry import row_copier
from ..ops.linear.entry import MixedLinear
from ..ops.linear.rounding import MIN_ROUNDED_ROWS, may_round, rounded
from ..ops.linear.weight import dense_weight
from ..ops.precompiler import precompiling
from ..ops.sampling.entry import sample
from ..ops.sampling.settings import Needs
from ..state.flat_batch import ForwardBatch
from ..state.pool import StatePool
from .layer_loop import Decoder, roots
from .others import Others
from .resolved import ResolvedModel
from .watch import walk

Launch = Callable[[ForwardBatch, bool], None]  # launches a pass, as one that is too large for a graph or not
# Passes with these counts, decodes and kept tokens launch every variant. The last runs as if too large for a graph.
_PASSES = (([1], 1, 1), ([1] * 2, 2, 1), ([1] * 12, 12, 1), ([20], 0, 1), ([2] * 20, 0, 0), ([1, 600], 1, 0))
_COMPILED: set[Hashable] = set()
_COMPILED_TOGETHER = weakref.WeakKeyDictionary[Others, set[torch.dtype]]()


def precompile(model: Decoder, resolved: ResolvedModel, like: Tensor, launch: Launch) -> None:
    """Compiles a model's kernels once. It skips a model with hooks, which would take these passes for real ones.

    The passes of a divided model communicate. So its processes all run them, at its first pass in each dtype, whatever
    one of them has compiled for another model or has changed since.
    """
    done = resolved.compiled if model.peers is None else _COMPILED_TOGETHER.setdefault(model.peers, set())
    if like.dtype in done or resolved.observed or not has_kernels(like.device):
        return
    done.add(like.dtype)
    modules = walk(roots(model))
    weights = frozenset((weight.shape, weight.dtype) for weight in tensors(modules))
    factors = [module.factors for module in modules if isinstance(module, MixedLinear)]
    factors += [own for module in modules if isinstance(module, MixedExperts) for own in module.factors if own]
    adapters = tuple((each.rank, each.rank_unit, each.like.dtype) for each in factors)
    key = (type(model), like.dtype, like.device, weights, adapters, frozenset(resolved.specs.values()))
    if key not in _COMPILED or model.peers is not None:
        _COMPILED.add(key)
        with precompiling():
            launch_every_kernel(model, resolved, like, launch)


def launch_every_kernel(model: Decoder, resolved: ResolvedModel, like: Tensor, launch: Launch) -> None:
    for counts, decodes, kept in _PASSES if resolved.prefills_in_place else _PASSES[:3]:
        pool, large = StatePool(resolved.specs, recurrent=False), sum(counts) > 100
        launch(ForwardBatch(pool, pool.add(len(counts)), counts, decodes, kept=kept), large)
    if resolved.rounds and may_round(unrounded := like.new_zeros(MIN_ROUNDED_ROWS, like.shape[-1])):
        rounded(unrounded)  # in a pass without a cache, no norm does this
    row_copier([like.new_zeros(2, 16)])([0], [1])
    table = getattr(model.get_input_embeddings(), "weight", None)  # the head has its shape
    if type(table) is torch.nn.Parameter and (table.dtype, table.device) == (like.dtype, like.device):
        from ..ops.linear.step import linear_step

        for rows in (1, 2, 12):
            linear_step(like.new_zeros(rows, like.shape[-1]), [dense_weight(table)])
        scores, settings = like.new_zeros(1, len(table)), like.new_zeros(1, 16, dtype=torch.int32)
        for noise in (None, scores.float()):
            sample(scores, settings, Needs(True, True, True), noise)

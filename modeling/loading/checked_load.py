"""from_pretrained's reading of the weights, with checks before and after it."""

import logging
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.modeling_utils import load_state_dict

from ..compat.loader import LoadConfig, LoadResult, may_be_missing
from .files import INDEX, Shapes, Types, describe, read_headers, shard_names
from .names import adopt_shapes, auto_classes_of, without_foreign_rules
from .quantised.fp8 import finish_fp8, prepare_fp8
from .quantised.library import check_readable
from .quantised.modules import fit_to_checkpoint
from .quantised.scales import check_scales
from .quantised.settings import settings_in_use
from .quantised.tensors import check_declared, spelling
from .reading import read_weights
from .spellings import Source, Spellings
from .tensors import compare, refuse_misshapen, refuse_missing, refuse_quantised
from .unused import unused_test

_EXPERT = re.compile(r"(.+\.experts)\.\d+\.")


def stored_tensors(state_dict: dict[str, Tensor] | None, files: list[str]) -> tuple[Shapes, Types]:
    if state_dict is None and all(str(file).endswith(".safetensors") for file in files):
        return read_headers(files)
    parts = [state_dict] if state_dict is not None else [load_state_dict(file, "meta") for file in files]
    tensors = [entry for part in parts for entry in part.items()]
    return {name: tuple(t.shape) for name, t in tensors}, {name: spelling(t.dtype) for name, t in tensors}


def without_new_head(model: PreTrainedModel, missing: Iterable[str]) -> list[str]:
    """The missing tensors, less those of a new head. A causal model's checkpoint must hold its own head."""
    saved_as = auto_classes_of(model.config.architectures)
    had_head = not saved_as or "AutoModelForCausalLM" in saved_as
    if model.base_model is model or (model.can_generate() and had_head):
        return list(missing)
    head = {name for name, _ in model.named_parameters() if not name.startswith(f"{model.base_model_prefix}.")}
    return [name for name in missing if name not in head]


def fresh_experts(model: PreTrainedModel, missing: Shapes, stored: Shapes) -> dict[str, Tensor]:
    """transformers initialises whole parameters only, so the gaps in a layer's stack of experts are filled first."""
    started = {match[1] for match in map(_EXPERT.match, stored) if match}
    gaps = [name for name in missing if (match := _EXPERT.match(name)) and match[1] in started]
    if gaps:
        logging.getLogger("hybridlm").warning("hybridlm: initialised afresh: %s", ", ".join(gaps))
    return {name: torch.randn(missing[name], device="cpu") * model.config.initializer_range for name in gaps}


def checked_load(
    model: PreTrainedModel, state_dict: dict[str, Tensor] | None, files: list[str], load_config: LoadConfig
) -> LoadResult:
    load_config = without_foreign_rules(model.config.model_type, load_config)
    source = load_config.pretrained_model_name_or_path
    loading = model.config._loading.get()
    allow_missing = loading is not None and loading.allow_missing_weights
    if load_config.sharded_metadata:
        shard_names(load_config.sharded_metadata["weight_map"], f"{source}/{INDEX}")
    where = describe(source, files) if files else "The state dict"
    (stored, types), spellings, fresh = stored_tensors(state_dict, files), Spellings(model), {}
    sources, is_unused = spellings.sources(stored), unused_test(model, load_config.weight_mapping or ())
    used = {name: origin for name, origin in sources.items() if not is_unused(name)}
    used_names = dict.fromkeys(origin.name for origin in used.values())
    unused = {name: kind for name, kind in types.items() if name not in used_names}
    check_scales(state_dict, files, used_names, where)
    stored = {name: origin.shape(stored) for name, origin in used.items()}
    types = {name: types[origin.name] for name, origin in used.items()}
    if load_config.hf_quantizer is None:
        check_declared(settings_in_use(model.config), types, unused)
        check_readable(settings_in_use(model.config), state_dict, files, used_names)
    fit_to_checkpoint(model, stored, types, unused, load_config, where)
    # A quantiser has its own names and shapes, and ZeRO-3 hides the model's. Those loads are checked only afterwards.
    if getattr(load_config.hf_quantizer, "pre_quantized", False) or is_deepspeed_zero3_enabled():
        adopt_shapes(model, stored)
    else:
        found = compare(model, stored, load_config.weight_mapping or ())
        refuse_quantised(found, where)
        if not load_config.ignore_mismatched_sizes:
            refuse_misshapen(found, where)
        if not allow_missing:
            refuse_missing(without_new_head(model, found.missing), where)
        fresh = fresh_experts(model, found.missing, stored)
    if fp8 := loading and loading.fp8:
        load_config = prepare_fp8(model, fp8, stored, load_config, where)

    source_tensors = state_dict, files
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if fresh and state_dict is None:
            files = [*files, str(Path(scratch, "fresh.safetensors"))]
            save_file(fresh, files[-1])
        elif fresh and state_dict is not None:
            state_dict = {**state_dict, **fresh}
        sources.update({name: Source(name) for name in fresh})
        report, offloaded = read_weights(model, state_dict, files, sources, stored, types, load_config)

    if not allow_missing:
        tied = [set(pair) for pair in model.all_tied_weights_keys.items()]
        missing = set(report.missing_keys).difference(*(pair for pair in tied if not pair <= set(report.missing_keys)))
        missing = {name for name in missing if not may_be_missing(model, name)}
        refuse_missing(without_new_head(model, sorted(missing)), where)
    model.stored_prefix = spellings.stored_prefix(used_names)
    if unused and (loading is None or loading.keep_unused_tensors):
        # Only the process that saves needs tensors that outlast a write into their files.
        model.unused.read(*source_tensors, unused.__contains__, copy=model.should_save_on_this_rank(True))
    if fp8:
        finish_fp8(model, fp8, where)
    return report, offloaded

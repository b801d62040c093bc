"""Has PEFT show us an adapter's config and tensors before it uses them. Other models are left as they were."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .imports import once_imported

PEFT_PREFIX = "base_model.model."
_PACKAGE = __name__.rpartition("compat")[0]
_BATCHING = ("generate_batch", "init_continuous_batching", "continuous_batching_context_manager")
Tensors = dict[str, Tensor]
_DOWNLOAD_OPTIONS = ("subfolder", "revision", "cache_dir", "token", "local_files_only")
_INCOMING: ContextVar[Callable[[], Tensors] | None] = ContextVar("adapter", default=None)


class AdapterConfig(Protocol):
    """The fields that all of PEFT's configs have."""

    peft_type: str
    inference_mode: bool


class Tuner(Protocol):
    peft_config: dict[str, AdapterConfig]


class Fitter(Protocol):
    def fit_config(self, config: AdapterConfig, read: Callable[[], Tensors] | None) -> None:
        """`read` returns the tensors of an adapter that is being loaded, without PEFT's prefix."""

    def fit_tensors(self, tensors: Tensors, name: str) -> Tensors:
        """Takes and gives names without PEFT's prefix."""


def _peft() -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise ImportError("Adapters need PEFT.") from error
    return peft


@contextmanager
def loading_adapter(source: object, options: Mapping[str, object]) -> Iterator[None]:
    """Within it, a fitter may read the adapter's tensors early. A config does not say which modules it was made for.

    `source` is a folder, a repo or the tensors.
    """

    def read() -> Tensors:
        wanted = {key: options[key] for key in _DOWNLOAD_OPTIONS if options.get(key)}
        tensors = source if isinstance(source, Mapping) else _peft().load_peft_weights(str(source), "cpu", **wanted)
        return {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in tensors.items()}

    outer = _INCOMING.set(None if source is None else read)
    try:
        yield
    finally:
        _INCOMING.reset(outer)


def patch_peft(kind: type, fitter: Callable[[PreTrainedModel], Fitter]) -> None:
    """Patches PEFT for models of class `kind`. The package and each export have such a class, so patches stack."""
    once_imported("peft", functools.partial(_patch, kind, fitter))


def _patch(kind: type, fitter: Callable[[PreTrainedModel], Fitter]) -> None:
    try:
        from peft import peft_model
        from peft.tuners.lora import ParamWrapper
        from peft.tuners.tuners_utils import BaseTuner
        from peft.utils import transformers_weight_conversion as conversion

        inject, check_target = BaseTuner.inject_adapter, BaseTuner._check_target_module_compatiblity
        look_up = peft_model.PeftModel.__getattr__
        convert = conversion.convert_peft_adapter_state_dict_for_transformers
        load, load_another = peft_model.PeftModel.from_pretrained.__func__, peft_model.PeftModel.load_adapter
        assign, activate = peft_model.set_peft_model_state_dict, ParamWrapper._activate_lora
    except (ImportError, AttributeError) as error:  # whoever imports PEFT may not be using it on our models
        logging.getLogger("hybridlm").warning(
            "hybridlm: with this version of PEFT, adapters are neither renamed nor checked (%s). Use peft 0.22.", error
        )
        return

    def fitted(model: nn.Module, tensors: Tensors, name: str) -> Tensors | None:
        """The tensors under our names, or None for a model that is not ours."""
        for prefix, ours in (("", model), (PEFT_PREFIX, getattr(getattr(model, "base_model", None), "model", None))):
            if isinstance(ours, kind) and name in getattr(ours, "peft_config", ()):
                bare = {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in tensors.items()}
                shared = {key: bare.pop(key) for key in list(bare) if key.startswith("base_model.")}  # as VeRA's
                return shared | {prefix + key: tensor for key, tensor in fitter(ours).fit_tensors(bare, name).items()}
        return None

    @functools.wraps(inject)
    def inject_adapter(tuner: Tuner, model: nn.Module, adapter_name: str, *args: object, **kwargs: object) -> None:
        if isinstance(model, kind):
            fitter(model).fit_config(tuner.peft_config[adapter_name], _INCOMING.get())
        inject(tuner, model, adapter_name, *args, **kwargs)

    @functools.wraps(load)
    def from_pretrained(cls: type, model: nn.Module, model_id: object, *args: object, **kwargs: object) -> object:
        with loading_adapter(model_id, kwargs):
            return load(cls, model, model_id, *args, **kwargs)

    @functools.wraps(load_another)
    def load_adapter(wrapper: nn.Module, model_id: object, *args: object, **kwargs: object) -> object:
        with loading_adapter(model_id, kwargs):
            return load_another(wrapper, model_id, *args, **kwargs)

    @functools.wraps(check_target)
    def check_unless_ours(tuner: Tuner, peft_config: AdapterConfig, model: nn.Module, target_name: str) -> None:
        """PEFT refuses Nemotron-H's out_proj by the model type, since other classes bypass it. Ours call it."""
        if not isinstance(model, kind):
            check_target(tuner, peft_config, model, target_name)

    @functools.wraps(convert)
    def convert_tensors(
        model: nn.Module, peft_config: AdapterConfig, adapter_state_dict: Tensors, adapter_name: str = "default"
    ) -> Tensors:
        """set_peft_model_state_dict looks this up at each call, so the patch also reaches earlier imports."""
        tensors = fitted(model, adapter_state_dict, adapter_name)
        return convert(model, peft_config, adapter_state_dict, adapter_name) if tensors is None else tensors

    @functools.wraps(assign)
    def assign_tensors(model: nn.Module, tensors: Tensors, adapter_name: str = "default", **kwargs: object) -> object:
        """PEFT takes the weights of `modules_to_save` from the tensors as they were before it converted them."""
        return assign(model, fitted(model, tensors, adapter_name) or tensors, adapter_name, **kwargs)

    @functools.wraps(look_up)
    def look_up_checked(wrapper: nn.Module, name: str) -> object:
        """PEFT's wrapper hands the batching methods through, so only here can its kind of adapter be checked."""
        found = look_up(wrapper, name)
        if name not in _BATCHING or not isinstance(getattr(found, "__self__", None), kind):
            return found

        @functools.wraps(found)
        def checked(*args: object, **kwargs: object) -> object:
            check_batchable(wrapper)
            return found(*args, **kwargs)

        return checked

    @contextmanager
    def activate_without_trace(wrapper: ParamWrapper, active_adapters: list[str]) -> Iterator[None]:
        """PEFT registers the parameter anew for each call. That would pass for a change of the model in inference."""
        base = wrapper.get_base_layer()
        ours = any(each.__module__.startswith(_PACKAGE) for each in type(base).__mro__) and not torch.is_grad_enabled()
        found = dict(base._parameters) if ours else {}
        counted = tuple(weight for weight in found.values() if weight is not None and not weight.is_inference())
        try:
            with torch.autograd._unsafe_preserve_version_counter(counted), activate(wrapper, active_adapters):
                yield
        finally:
            for name in found:  # in their earlier order
                base._parameters[name] = base._parameters.pop(name)

    @functools.wraps(activate)
    def activate_lora(wrapper: ParamWrapper, active_adapters: list[str]) -> AbstractContextManager[None]:
        return (activate if torch.compiler.is_compiling() else activate_without_trace)(wrapper, active_adapters)

    ParamWrapper._activate_lora = activate_lora
    peft_model.PeftModel.__getattr__ = look_up_checked
    peft_model.PeftModel.from_pretrained, peft_model.PeftModel.load_adapter = classmethod(from_pretrained), load_adapter
    BaseTuner.inject_adapter, BaseTuner._check_target_module_compatiblity = inject_adapter, check_unless_ours
    conversion.convert_peft_adapter_state_dict_for_transformers = convert_tensors
    peft_model.set_peft_model_state_dict = assign_tensors


def check_batchable(model: object) -> None:
    """Refuses an adapter that PEFT's wrapper applies around each call. Continuous batching makes no such call."""
    for config in getattr(model, "peft_config", {}).values():
        method = "aLoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type.name
        if config.is_prompt_learning or method in ("aLoRA", "XLORA", "POLY"):
            raise ValueError(f"Continuous batching cannot apply {method} adapters. Call generate() with its own cache.")


def adapt_weight_of(kind: type[nn.Module], config: AdapterConfig) -> None:
    """Lets a LoRA config name modules of `kind` as if they were Linears. The adapter changes their `weight`."""
    config._register_custom_module({kind: _weight_adapter})  # type: ignore[attr-defined]


def adapt_quantised_experts(kind: type[nn.Module], config: AdapterConfig) -> None:
    """Lets a LoRA config's `target_parameters` name the parameters of modules of `kind`."""
    config._register_custom_module({kind: _experts_adapter})  # type: ignore[attr-defined]


def _experts_adapter(module: nn.Module, name: str, **options: object) -> nn.Module:
    from .peft_experts import ParamWrapper

    if options.get("parameter_name") is None:
        raise ValueError("target_modules names a layer's experts as a whole. Name their target_parameters instead.")
    return ParamWrapper(module, name, **options)


def targets_module(config: AdapterConfig, path: str) -> bool:
    """Whether the config would adapt a Linear at this path of the inner model."""
    if (targets := getattr(config, "target_modules", None)) == "all-linear":
        config = copy.copy(config)
        vars(config)["target_modules"] = ".*"
    return bool(targets and _peft().tuners.tuners_utils.check_target_module_exists(config, path))


def _weight_adapter(module: nn.Module, name: str, config: AdapterConfig, **options: object) -> nn.Module:
    without_dropout = copy.copy(config)  # a change of the weight has no input of its own to drop
    without_dropout.lora_dropout = 0.0  # type: ignore[attr-defined]
    options = {**options, "parameter_name": "weight"}
    return _peft().tuners.lora.ParamWrapper(module, name, config=without_dropout, **options)


def is_adapted(module: nn.Module) -> bool:
    """Whether it is one of PEFT's layers, or its wrapper for `modules_to_save` or trainable tokens."""
    return hasattr(type(module), "adapter_layer_names")


def lora_tensors(model: PreTrainedModel, name: str) -> Tensors:
    """Returns an injected LoRA adapter's tensors. It gathers no shards, since not every process may call it."""
    local = {key: t.to_local() if hasattr(t, "to_local") else t for key, t in model.state_dict().items()}
    return _peft().get_peft_model_state_dict(model, local, name, save_embedding_layers=False)


def inject_lora(model: PreTrainedModel, settings: Mapping[str, object]) -> None:
    """Adds the adapter "default" in place, by the keys of an adapter_config.json."""
    _peft().inject_adapter_in_model(_peft().LoraConfig.from_peft_type(**{**settings, "inference_mode": True}), model)


def merged_module(layer: nn.Module) -> nn.Module:
    """Merges one of PEFT's layers into the module that it wraps, and returns that module."""
    wrapper: Any = layer
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    wrapper.merge()
    return wrapper.get_base_layer()


def stacked_factors(layer: nn.Module) -> tuple[nn.Module, dict[str, tuple[Tensor, Tensor, float]]]:
    """Unwraps `target_parameters`. Expert e of a stacked parameter gains scale * left[e] @ right[e]."""
    wrapper: Any = layer
    factors = {}
    while hasattr(wrapper, "get_delta_factors"):
        factors[wrapper.parameter_name] = wrapper.get_delta_factors("default")
        wrapper = wrapper.base_layer
    return wrapper, factors


def set_adapter_tensors(model: PreTrainedModel, tensors: Tensors, name: str, ignore_mismatched: bool) -> list[str]:
    """Returns the names of the model's tensors that were not set."""
    assign = _peft().peft_model.set_peft_model_state_dict  # the patched one
    return assign(model, tensors, name, ignore_mismatched_sizes=ignore_mismatched).missing_keys

"""Between a checkpoint's names and shapes and the model's."""

from typing import Any

from torch import nn
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from ..layers.experts import Experts, stacked_up_name
from .checkpoint_files import Shapes


def stack_experts_on_load(model_class: type, path: str, names: tuple[str, ...]) -> None:
    """Has from_pretrained stack the experts at `path` in each layer, and save_pretrained take them apart again.

    The rules are filed under the inner model's class name, which is ours alone: under a name or model type that
    transformers also has, they would break its own class.
    """
    *ups, down = (f"{path}.*.{name}.weight" for name in names)
    joining = [Concatenate(dim=1)] if len(ups) > 1 else []
    rules = [
        WeightConverter(ups, f"{path}.{stacked_up_name(names)}", operations=[MergeModulelist(dim=0), *joining]),
        WeightConverter(down, f"{path}.down_proj", operations=[MergeModulelist(dim=0)]),
    ]
    register_checkpoint_conversion_mapping(model_class.__name__, rules, overwrite=True)


def checkpoint_shapes(model: nn.Module) -> Shapes:
    """The name and shape of each tensor in the model's checkpoint. A tied head is left out."""
    tied = getattr(model, "all_tied_weights_keys", {})
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name not in tied}
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            stacks = {name: shapes.pop(f"{path}.{name}") for name in (module.up_name, "down_proj")}
            for name, stacked, (_, rows) in module.slices():
                _, height, width = stacks[stacked]
                shapes[f"{path}.{name}"] = (len(range(height)[rows]), width)
    return shapes


def adopt_shapes(model: nn.Module, shapes: Shapes) -> None:
    """Lets modules whose tensors are published in several shapes take on a checkpoint's."""
    by_layer = {name.partition("layers.")[2]: shape for name, shape in shapes.items()}  # whatever the prefix
    module: Any
    for path, module in model.named_modules():
        if hasattr(module, "adopt_shape"):
            for name, _ in list(module.named_parameters(recurse=False)):
                if shape := by_layer.get(f"{path}.{name}".partition("layers.")[2]):
                    module.adopt_shape(name, shape)

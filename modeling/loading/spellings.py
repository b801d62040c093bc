"""The names that other code gives our tensors: transformers' own classes, and the publishers' earlier code."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from ..layers.experts import ExpertList, stacked_up_name
from .files import Shapes

_USUAL_PREFIX = "model."  # of the inner model in transformers' classes, whatever the hub calls it
_WRAPPER = "language_model."  # of the text model inside a multimodal one


@dataclass(frozen=True)
class Source:
    """A stored tensor, or the part of it that `index` selects."""

    name: str
    index: tuple[int | slice, ...] = ()

    def take(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors[self.name][self.index] if self.index else tensors[self.name]

    def read(self, file: safe_open) -> Tensor:
        return file.get_slice(self.name)[self.index] if self.index else file.get_tensor(self.name)

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        stored = shapes[self.name]
        return tuple(torch.empty(stored, device="meta")[self.index].shape) if self.index else stored


def cuts(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name into a path and what follows it, the longest path first."""
    end = len(name)
    while end > 0:
        yield name[:end], name[end:]
        end = name.rfind(".", 0, end)


def _rows(total: int, parts: int) -> list[slice]:
    return [slice(total * part // parts, total * (part + 1) // parts) for part in range(parts)]


class Spellings:
    """Built from the `older_names` and `joined_names` of the inner model and its layers."""

    def __init__(self, model: PreTrainedModel) -> None:
        inner = model.base_model
        self.prefix, self.has_head = f"{model.base_model_prefix}.", inner is not model
        # `equal_prefixes` are each a publisher's own spelling, so a save keeps the one that its source has.
        self.equal_prefixes: tuple[str, ...] = getattr(inner, "equal_prefixes", (self.prefix,))
        self.prefixes = (*self.equal_prefixes, *getattr(inner, "other_prefixes", ()), _USUAL_PREFIX)
        self.children = {name for name, _ in inner.named_children()}
        # From paths that others use inside the inner model to ours. One tensor may hold several of ours.
        self.inside: dict[str, tuple[str, ...]] = {}
        self.separate_experts: dict[str, tuple[str, ...]] = {}
        for path, module in inner.named_modules():
            at = f"{path}." if path else ""
            if hasattr(type(module), "older_names"):
                self.inside.update({at + old: (at + new,) for old, new in module.older_names.items()})
            if hasattr(type(module), "joined_names"):
                self.inside.update({at + old: tuple(at + n for n in new) for old, new in module.joined_names.items()})
            if isinstance(module, ExpertList):
                self.separate_experts[path] = module.names
        outside = {"lm_head": getattr(model, "head_path", None), "mtp": getattr(model, "drafting_path", None)}
        self.heads = {wrapper + old: new for old, new in outside.items() if new for wrapper in ("", _WRAPPER)}
        if hasattr(model, "score"):
            self.heads["classifier"] = "score"  # as token classifiers of transformers 4 have it
        self.older: dict[str, list[str]] = defaultdict(list)
        for old, paths in self.inside.items():
            for path in paths:
                self.older[path].append(old)

    def ours(self, name: str, in_memory: bool = False) -> list[str]:
        """Our name for a tensor or a module, or our names for its rows. An unknown name stays as it is.

        A checkpoint may have the inner model's prefix or not. With `in_memory` it is as this model has it.
        """
        prefix = next((known for known in self.prefixes if name.startswith(known)), "")
        rest = name.removeprefix(prefix)
        renamed = ([new + tail for new in self.inside[path]] for path, tail in cuts(rest) if path in self.inside)
        names = next(renamed, [rest])
        if names[0].partition(".")[0] in self.children:
            return [self.prefix + new if (self.has_head if in_memory else prefix) else new for new in names]
        return [next((self.heads[path] + tail for path, tail in cuts(name) if path in self.heads), name)]

    def stored_prefix(self, names: Iterable[str]) -> str | None:
        """The prefix that a save must give the inner model's tensors, if they lack it in memory."""
        inner = tuple(prefix + child + "." for prefix in self.prefixes for child in self.children)
        if (name := next((name for name in names if name.startswith(inner)), None)) is None:
            return None
        prefix = next(filter(name.startswith, self.equal_prefixes), self.prefix)
        return None if self.has_head and prefix == self.prefix else prefix

    def others(self, name: str) -> list[str]:
        """The names that one of this model's modules or parameters has in other code."""
        if self.has_head and not name.startswith(self.prefix):
            return [old for old, new in self.heads.items() if new == name != old]
        rest = name.removeprefix(self.prefix)
        rests = [rest, *(old + tail for path, tail in cuts(rest) for old in self.older.get(path, ()))]
        return sorted({prefix + other for prefix in (*self.prefixes, "") for other in rests} - {name})

    def sources(self, shapes: Shapes, in_memory: bool = False) -> dict[str, Source]:
        """Where each tensor comes from, by our name. If one is stored under two spellings, only one is renamed."""
        sources: dict[str, Source] = {}
        for name, shape in shapes.items():
            parts = dict(self._parts(name, shape, in_memory))
            taken = any(new in sources or (new != name and new in shapes) for new in parts)
            sources.update({name: Source(name)} if taken else parts)
        return sources

    def _parts(self, name: str, shape: tuple[int, ...], in_memory: bool) -> Iterator[tuple[str, Source]]:
        names = self.ours(name, in_memory)
        path, _, stack = names[0].rpartition(".")
        projections = self.separate_experts.get(path.removeprefix(self.prefix), ())
        if projections and len(shape) == 3 and stack in (stacked_up_name(projections), "down_proj"):
            held = projections[-1:] if stack == "down_proj" else projections[:-1]
            for expert in range(shape[0]):
                for projection, rows in zip(held, _rows(shape[1], len(held))):
                    yield f"{path}.{expert}.{projection}.weight", Source(name, (expert, rows))
        elif len(names) > 1 and shape:
            yield from zip(names, (Source(name, (rows,)) for rows in _rows(shape[0], len(names))))
        else:
            yield names[0], Source(name)

    def respelled(self, tensors: Mapping[str, Tensor], in_memory: bool) -> dict[str, Tensor]:
        shapes = {name: tuple(getattr(tensor, "shape", ())) for name, tensor in tensors.items()}
        return {name: source.take(tensors) for name, source in self.sources(shapes, in_memory).items()}

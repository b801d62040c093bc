"""FSDP recipes name a layer class, and accelerate compares that with each module's `__class__.__name__`.

A recipe may have been written for transformers' class, the publisher's or ours, so a layer answers to all their names.
"""

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)


class _Name(str):
    others: tuple[str, ...] = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or other in self.others

    def __ne__(self, other: object) -> bool:
        return not self == other


def also_named(*others: str) -> Callable[[Class], Class]:
    def rename(cls: Class) -> Class:
        name = _Name(cls.__name__)
        name.others, cls.__name__ = others, name
        return cls

    return rename

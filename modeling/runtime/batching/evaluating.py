"""Puts a model into evaluation mode for a while, also when several managers use it at once."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..watch import walk

_LOCK = threading.Lock()
_USERS: weakref.WeakKeyDictionary[nn.Module, tuple[int, list[weakref.ref[nn.Module]]]] = weakref.WeakKeyDictionary()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """When the last user leaves, every module that was training is so again."""
    with _LOCK:
        users, training = _USERS.get(model, (0, []))
        found = [module for module in walk([model]) if module.training]
        _USERS[model] = users + 1, training + [weakref.ref(module) for module in found]
        for module in found:
            module.training = False
    try:
        yield
    finally:
        with _LOCK:
            users, training = _USERS.pop(model)
            if users > 1:
                _USERS[model] = users - 1, training
            for reference in training if users == 1 else ():
                if (alive := reference()) is not None:
                    alive.training = True

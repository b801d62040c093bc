"""Two pretend devices on the CPU, which refuse to be mixed as two GPUs do."""

import bisect
import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpreterBuilder

from modeling.ops import launch

FIRST, SECOND = DEVICES = torch.device("cpu", 0), torch.device("cpu", 1)
_ANY_DEVICE = (Tensor.copy_, Tensor.data.__set__, torch._has_compatible_shallow_copy_type, Tensor.is_set_to)
_ONLY_SHAPES = (Tensor.view_as, Tensor.reshape_as, Tensor.expand_as)


class Mixed(AssertionError):
    pass


class PretendDevices(TorchFunctionMode):
    """A storage lies on the device that made it or that it was moved to. Any other is the host's, and goes with both.

    launches: the devices on which kernels have run.
    """

    homes = weakref.WeakKeyDictionary()  # of all instances, since operations cache small tensors for each device

    def __init__(self):
        super().__init__()
        self.launches = set()

    def home(self, tensor):
        with torch._C.DisableTorchFunction():
            return None if tensor.is_meta else self.homes.get(tensor.untyped_storage())

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function == Tensor.device.__get__:
            return self.home(args[0]) or function(*args)
        if function == Tensor.get_device:
            return -1 if (home := self.home(args[0])) is None else home.index
        if function in (Tensor.to, Tensor.cpu, Tensor.type_as):
            return self._moved(function, args, kwargs)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        homes = set(map(self.home, tensors[:1] if function in (*_ANY_DEVICE, *_ONLY_SHAPES) else tensors)) - {None}
        if len(homes) > 1:
            raise Mixed(f"{function.__name__} has tensors on both devices")
        result, home = function(*args, **kwargs), next(iter(homes), None)
        if kwargs.get("device") is not None:
            home = torch.device(kwargs["device"])
        given = {tensor.untyped_storage() for tensor in tensors}
        for tensor in tree_leaves(result) if home in DEVICES else ():
            if isinstance(tensor, Tensor) and tensor.untyped_storage() not in given:
                self.homes.setdefault(tensor.untyped_storage(), home)
        return result

    def _moved(self, function, args, kwargs):
        source = target = self.home(args[0])
        for value in ["cpu"] if function is Tensor.cpu else (*args[1:], *kwargs.values()):
            if isinstance(value, Tensor):
                target = self.home(value)
            elif isinstance(value, str | torch.device):
                target = torch.device(value) if torch.device(value) in DEVICES else None
        args, kwargs = tree_map_only((str, torch.device), lambda _: "cpu", (args, kwargs))
        result = function(*args, **kwargs)
        if target != source and result.untyped_storage() is args[0].untyped_storage():
            result = result.clone()
        if target is not None:
            self.homes[result.untyped_storage()] = target
        return result

    def checked(self, run):
        """A kernel also finds memory through tables of addresses, so its loads and stores are checked too."""

        def checked_run(kernel, grid, args, options):
            with torch._C.DisableTorchFunction():
                tensors = [value for value in tree_leaves((args, options)) if isinstance(value, Tensor)]
                if len(homes := set(map(self.home, tensors))) > 1 or None in homes:
                    raise Mixed(f"{kernel.fn.__name__} has arguments on {homes}")
                self.launches |= homes
                others = (storage for storage, home in list(self.homes.items()) if home not in homes)
                edges = sorted(s.data_ptr() + n for s in others if s.nbytes() for n in (0, s.nbytes()))

                def guarded(name):
                    def access(builder, pointers, *rest):
                        mask = rest[name.endswith("store")].data
                        if mask.any() and bisect.bisect(edges, int(pointers.data[mask][0])) % 2:
                            raise Mixed(f"{kernel.fn.__name__} reaches memory of the other device")
                        return own(builder, pointers, *rest)

                    own = getattr(InterpreterBuilder, name)
                    return mock.patch.object(InterpreterBuilder, name, access)

                with guarded("create_masked_load"), guarded("create_masked_store"):
                    run(kernel, grid, args, options)

        return checked_run


@contextmanager
def two_devices():
    with PretendDevices() as mode, mock.patch.object(launch, "_run", mode.checked(launch._run)):
        yield mode

"""The gloo groups that the test processes join."""

import datetime
import faulthandler
import os

import torch.distributed as dist
from torch.distributed import distributed_c10d


class OneThreadGloo(dist.ProcessGroupGloo):
    """A group with one worker thread, which torch has no setting for.

    In torch 2.13 the two workers of a group store the name of their last collective in one string, without a lock. The
    name behind `DTensor.full_tensor()` is long enough to lie on the heap, so now and then both workers free it, and the
    process aborts.
    """

    def __init__(self, store, rank, size, timeout):
        options = self._Options()
        options._devices, options._threads, options._timeout = [self.create_device(interface="lo")], 1, timeout
        super().__init__(store, rank, size, options)


def join(store, rank, size):
    """Starts the default group. The groups that a device mesh adds later have one worker thread too."""
    faulthandler.enable()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    distributed_c10d.ProcessGroupGloo = OneThreadGloo
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), world_size=size, rank=rank)


def leave():
    backends = [group._get_backend(group._device_types[0]) for group in distributed_c10d._world.pg_map]
    assert {backend.options._threads for backend in backends} == {1}, "torch made a group without OneThreadGloo"
    dist.destroy_process_group()

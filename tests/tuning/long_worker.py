"""What test_long_samples.py runs in each of two processes, whose samples have unequal lengths: `FOLDER RANK`."""

import sys
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from modeling.layers import checkpointing
from tests.loading.checkpoints import load
from tests.parallel import gloo
from tests.tiny import random_ids, tiny_model

from .helpers import gradients

NAMES, LENGTHS = ("jamba", "phi4flash"), (7, 27)


def loss_of(model, rank):
    return model.train()(ids := random_ids(1, LENGTHS[rank]), labels=ids).loss


def main(folder, rank):
    torch.set_num_threads(1)
    checkpointing.CHUNK_BYTES, checkpointing.MIN_CHUNK = 0, 8
    gloo.join(folder / "store", rank, 2)
    mesh, results = init_device_mesh("cpu", (2,)), {}
    for name in NAMES:
        sharded, replicated = tiny_model(name), tiny_model(name)
        for module in (*sharded.model.layers, sharded):
            fully_shard(module, mesh=mesh)
        sharded.gradient_checkpointing_enable()
        replicated.gradient_checkpointing_enable({"use_reentrant": name == "jamba"})
        wrapped = DistributedDataParallel(replicated)
        results[name] = gradients(sharded, loss_of(sharded, rank)), gradients(replicated, loss_of(wrapped, rank))
        (divided := load(folder / name, tp_plan="auto")).gradient_checkpointing_enable()
        results[name] += (gradients(divided, loss_of(divided, 1)),)
    torch.save(results, folder / f"{rank}.pt")
    gloo.leave()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

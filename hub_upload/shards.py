"""Writes tensors as safetensors shards as they come, so that at most one shard is in memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from modeling.loading.files import INDEX, WEIGHTS
from modeling.loading.writing import follow_umask

from .writing import write_json

SHARD_BYTES = 2**31


def _grouped(groups: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard, size = dict[str, Tensor](), 0
    for group in groups:
        more = sum(tensor.nbytes for tensor in group.values())
        if shard and size + more > SHARD_BYTES:
            yield shard
            shard.clear()  # the caller still holds it
            size = 0
        shard.update(group)
        size += more
    yield shard


def write_shards(groups: Iterable[dict[str, Tensor]], folder: Path) -> int:
    """The tensors of a group stay in one file. Returns the bytes of all tensors."""
    contents, total = list[list[str]](), 0
    for shard in _grouped(groups):
        try:
            save_file(shard, folder / f"{len(contents)}.partial", {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"The weights could not be written: {error}. Check the free space on that disk.") from None
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    homes = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors" if len(contents) > 1 else WEIGHTS
        (folder / f"{number}.partial").rename(folder / file)
        homes.update(dict.fromkeys(names, file))
    if len(contents) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})
    follow_umask(folder)
    return total

"""Messages between the hosts of the processes that batch together, and the heartbeat by which they fail together."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.distributed import ProcessGroup

from .collectives import over_nccl

T = TypeVar("T")
SILENCE_SECONDS = 60  # after which a process counts as dead. One that has exited is noticed at the next beat.
_BEAT_SECONDS = 0.5
_IDLE = timedelta(days=3650)  # a server may wait any time for its next request


class _Beat(NamedTuple):
    done: bool
    leaving: bool
    failure: str | None


class Link:
    """Its groups are gloo's, since a message over NCCL would wait for the GPU. All processes make it together.

    busy: a manager runs, so nothing else may communicate. leaving: this process asks the first to stop.
    failure: why the processes are out of step for good.
    """

    def __init__(self, model_groups: list[ProcessGroup]) -> None:
        self._messages = dist.new_group(backend="gloo", timeout=_IDLE)
        self._beats = dist.new_group(backend="gloo", timeout=timedelta(seconds=SILENCE_SECONDS))
        self._model_groups, self.rank, self._size = model_groups, dist.get_rank(), dist.get_world_size()
        self.busy = self.leaving = False
        self.failure: str | None = None

    def error(self) -> RuntimeError:
        return RuntimeError(f"{self.failure} The processes that share this model have to be started again.")

    def check(self) -> None:
        if self.failure is not None:
            raise self.error()

    def share(self, message: object = None) -> Any:
        """Returns the first process's message."""
        self.check()
        dist.broadcast_object_list(messages := [message], group=self._messages, group_src=0)
        return messages[0]

    def exchange(self, call: str, own: T) -> list[T]:
        """Returns every process's value. `call` names what the caller of each must have called."""
        self.check()
        calls, values = zip(*self._gathered(self._messages, (call, own)))
        if len(set(calls)) > 1:
            raise ValueError(
                f"The processes that share a model are at different calls: {', '.join(calls)}. Make the same calls in "
                "all of them."
            )
        return list(values)

    @contextmanager
    def watching(self, on_failure: Callable[[], None], on_leaving: Callable[[], None]) -> Iterator[None]:
        """All processes enter it together. It raises in each if one raises within it, exits or falls silent.

        The callbacks run on the heartbeat's thread, because this one may by then be waiting for a dead process.
        """
        done, own = threading.Event(), list[str]()
        heart = threading.Thread(
            target=self._beat, args=(done, own, on_failure, on_leaving), name="hybridlm-heartbeat", daemon=True
        )
        heart.start()
        try:
            yield
        except BaseException as error:
            own.append(f"Process {self.rank} has failed with {type(error).__name__}: {str(error).rstrip('.')}.")
            raise
        finally:
            done.set()
            heart.join()
        self.check()

    def _beat(
        self, done: threading.Event, own: list[str], on_failure: Callable[[], None], on_leaving: Callable[[], None]
    ) -> None:
        while self.failure is None:
            try:
                beats = self._gathered(
                    self._beats, _Beat(done.wait(_BEAT_SECONDS), self.leaving, next(iter(own), None))
                )
            except RuntimeError as error:
                lost = f"Another process has exited, or has been silent for {SILENCE_SECONDS} s ({error})."
                beats = [_Beat(True, False, lost)]
            self.failure = next((beat.failure for beat in beats if beat.failure), None)
            if self.failure is None and all(beat.done for beat in beats):
                return
            if any(beat.leaving for beat in beats):
                on_leaving()
        if not own:
            on_failure()
        for group in filter(over_nccl, self._model_groups):  # this ends their kernels, but then waits for their graphs
            threading.Thread(target=group.abort, name="hybridlm-abort", daemon=True).start()

    def _gathered(self, group: ProcessGroup, own: T) -> list[T]:
        dist.all_gather_object(values := [own] * self._size, own, group)
        return values

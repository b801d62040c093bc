"""The type of the `ctx` that autograd passes to a Function."""

from typing import Protocol

from torch import Tensor


class Context(Protocol):
    """A Function that keeps values of its own on `ctx` declares them in a protocol that extends this one."""

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        """A None that was saved in place of a tensor comes back as None."""

    @property
    def needs_input_grad(self) -> tuple[bool, ...]: ...

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...

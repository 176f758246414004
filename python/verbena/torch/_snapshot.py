"""What a step may change before it commits, kept so that it can be rolled back."""

import copy
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def device_of(model: torch.nn.Module) -> torch.device:
    gpus = (weight.device for weight in model.parameters() if weight.is_cuda)
    return next(gpus, torch.device("cpu"))


class RandomState:
    """Of Python, NumPy, and PyTorch on the CPU and on that device."""

    def __init__(self, device: torch.device) -> None:
        self._undo: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(torch.set_rng_state, torch.get_rng_state()),
        ]
        if numpy := sys.modules.get("numpy"):
            self._undo.append(partial(numpy.random.set_state, numpy.random.get_state()))
        if device.type == "cuda":
            state = torch.cuda.get_rng_state(device)
            self._undo.append(partial(torch.cuda.set_rng_state, state, device))

    def restore(self) -> None:
        for action in self._undo:
            action()


class Options:
    """An optimizer's learning rates and the like, without its state for each weight."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    def _groups(self) -> list[dict[str, Any]]:
        """train_elastic also takes a plain object that steps several optimizers."""
        return getattr(self._optimizer, "param_groups", [])

    def state_dict(self) -> list[dict[str, Any]]:
        return [group | {"params": None} for group in self._groups()]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        # A step may have added a group.
        for group, saved in zip(self._groups(), state, strict=False):
            group.update(saved, params=group["params"])


class Snapshot:
    def __init__(self, model: torch.nn.Module, holders: Sequence[Stateful]) -> None:
        self._states = [(holder, copy.deepcopy(holder.state_dict())) for holder in holders]
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        self._randomness = RandomState(device_of(model))

    def restore(self) -> None:
        for holder, state in self._states:
            holder.load_state_dict(state)
        for module, name, buffer, saved in self._buffers:
            # The step may have written to the buffer, or replaced it.
            with torch.no_grad():
                setattr(module, name, buffer.copy_(saved) if buffer.shape == saved.shape else saved)
        self._randomness.restore()  # last, since a loader may draw a seed as it loads

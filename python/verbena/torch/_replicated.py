"""Elastic training in which every rank holds the whole state, as under DDP."""

import logging
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from . import _arguments
from ._elastic import ElasticJob, Member, furthest
from ._snapshot import Options, Stateful, device_of
from ._transfer import spread

_log = logging.getLogger("verbena")

Wrap = Callable[[torch.nn.Module], torch.nn.Module]


def _ddp(model: torch.nn.Module) -> torch.nn.Module:
    """The ranks have the same weights already."""
    return DistributedDataParallel(model, init_sync=False)


def _is_unused_ddp(module: torch.nn.Module) -> bool:
    """With the Python reducer, a compiled forward leaves no sign that it ran."""
    return isinstance(module, DistributedDataParallel) and not (
        module._lazy_init_ran or module._use_python_reducer
    )


def _has_gradients(model: torch.nn.Module) -> bool:
    return any(weight.grad is not None for weight in model.parameters())


class Elastic(ElasticJob):
    """Joins the job, in place of init_process_group.

    Each generation gets a new default process group, and `wrapped`, a new `wrap(model)`. A joiner
    gets a survivor's model, optimizer and `extra_state`.
    """

    wrapped: torch.nn.Module

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        first_step: int = 0,
        extra_state: Sequence[Stateful] = (),
        wrap: Wrap = _ddp,
        timeout: timedelta | None = None,
    ) -> None:
        _arguments.check_model_and_optimizer(model, optimizer)
        _arguments.check_extra_state(extra_state)
        self.model = self.wrapped = model
        self.optimizer, self._extra_state, self._wrap = optimizer, extra_state, wrap
        self._reached = 0  # the step at which the last generation was to start
        super().__init__(first_step, timeout)

    def detach(self) -> None:
        """In place of close(): keeps the last process group, for destroy_process_group() to end."""
        self._has_ended = True
        self._release()
        self._job.kept = False

    def _holders(self) -> Sequence[Stateful]:
        return [Options(self.optimizer), *self._extra_state]

    def _begin_update(self) -> None:
        """Only a warning, since the program may average the gradients by itself."""
        if _is_unused_ddp(self.wrapped) and _has_gradients(self.model):
            warnings.warn(
                "verbena: these gradients did not come through job.wrapped, so DDP has not "
                "averaged them, and the ranks' weights will drift apart. Call job.wrapped(inputs) "
                "in each step, not the model or an earlier job.wrapped.",
                stacklevel=1,
            )
        super()._begin_update()

    def _release(self) -> None:
        """A DDP's hooks stay on the parameters for as long as anything refers to it."""
        for module in self.wrapped.modules():
            if isinstance(module, DistributedDataParallel):
                module._remove_autograd_hooks()  # type: ignore[no-untyped-call]
        self.wrapped = self.model

    def _restore(self, members: Sequence[Member]) -> int:
        """At the job's start nobody has its state, and all take the first furthest rank's."""
        self.optimizer.zero_grad()
        ranks = range(len(members))
        first = furthest(members)
        have = [rank for rank in ranks if members[rank].has_state] or [first]
        step = members[first].next_step
        if step < self._reached:
            _log.warning("no rank has the state of step %d: going back to %d", self._reached, step)
        self._reached = step

        # A failure may have kept some of them from the scheduler's step, say, and not others.
        cut_short = [rank for rank in have if rank != first and members[rank].was_cut_short]
        self._spread(self._holders(), [first], cut_short, step)
        everything: list[Stateful] = [self.model, self.optimizer, *self._extra_state]
        self._spread(everything, have, sorted(set(ranks) - set(have)), step)
        self.wrapped = self._wrap(self.model)
        if any(hasattr(weight, "device_mesh") for weight in self.model.parameters()):
            raise ValueError("verbena: this model is sharded, so it needs ShardedElastic")
        return step

    def _spread(
        self, holders: Sequence[Stateful], have: list[int], lack: list[int], step: int
    ) -> None:
        def take(states: list[Any]) -> None:
            for holder, state in zip(holders, states, strict=True):
                holder.load_state_dict(state)
            self.next_step = step

        def give() -> list[Any]:
            return [holder.state_dict() for holder in holders]

        spread(give, take, have, lack, device_of(self.model))


def train_elastic(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    backward: Callable[[torch.nn.Module, int], object],
    steps: int,
    *,
    first_step: int = 0,
    after_step: Callable[[int], object] | None = None,
    extra_state: Sequence[Stateful] = (),
    wrap: Wrap = _ddp,
    timeout: timedelta | None = None,
) -> None:
    """Runs the loop of an Elastic until `steps` steps are done.

    Each step clears the gradients, calls `backward(wrapped_model, step)`, steps the optimizer, and
    calls `after_step(step)`. The last process group is there when it returns.
    """
    job = Elastic(
        model, optimizer, first_step=first_step, extra_state=extra_state, wrap=wrap, timeout=timeout
    )
    try:
        for step in job.steps(steps):
            with job.step(after=partial(after_step, step) if after_step else None):
                optimizer.zero_grad()
                result = backward(job.wrapped, step)
                if getattr(result, "requires_grad", False) and not _has_gradients(model):
                    warnings.warn(
                        "verbena: `backward` returned a loss and left no gradients, so this step "
                        "learns nothing. It must call loss.backward() itself.",
                        stacklevel=2,
                    )
                with job.update():
                    optimizer.step()
    finally:
        job.detach()

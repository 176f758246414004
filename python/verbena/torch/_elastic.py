"""A job whose steps commit on all ranks or on none, while ranks come and go.

    admit      re-form if something failed; take in joiners; rebuild if the members changed
    step       forward and backward        a failure rolls them back
               the vote, a barrier         just before the update
               the rest                    a failure only cuts it short

Weights change only after the vote, so a step needs no copy of them. A failure may end the vote on
some ranks and not on others. Those on which it failed re-form at once, and commit if any survivor
has: all had their gradients by then. So survivors never differ by a step. Only a rank whose own
exception takes it out of a step can fall behind. That ends the generation, and it gets the state
as a joiner does.
"""

import contextlib
import gc
import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import _plugin
from . import _groups, _interrupts, _native, _statistics
from ._snapshot import RandomState, Snapshot, Stateful, device_of

_log = logging.getLogger("verbena")


class Member(NamedTuple):
    """What a rank tells the others at the start of a generation."""

    has_state: int  # the job's, and not just what its own start-up gave it
    next_step: int
    former_rank: int  # PyTorch's; or -1
    is_voting: int
    was_cut_short: int  # its last step committed, but the block did not reach its end


def _settle(members: Sequence[Member]) -> list[Member]:
    """Ranks that are in the vote on a step commit it if another has. Any other that is behind has
    lost the job's state."""
    step = max((member.next_step for member in members if member.has_state), default=0)
    voted = (
        m._replace(next_step=step, was_cut_short=True)
        if m.is_voting and m.next_step + 1 == step
        else m
        for m in members
    )
    return [m._replace(has_state=m.has_state and m.next_step == step) for m in voted]


def furthest(members: Sequence[Member]) -> int:
    """The first rank of those whose state counts most."""
    progress = [(m.has_state, m.next_step, not m.was_cut_short) for m in members]
    return progress.index(max(progress))


class ElasticJob(ABC):
    """A subclass says how the state gets from one generation to the next."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    next_step: int

    def __init__(self, first_step: int, timeout: timedelta | None) -> None:
        if dist.is_initialized():
            raise RuntimeError("verbena: an elastic job makes the process group: do not start one")
        self.next_step = first_step
        self._timeout = timeout
        self._has_state = self._has_ended = self._is_in_step = False
        self._is_voting = self._has_committed = self._was_cut_short = self._owes_admit = False
        self._steps_begun = self._open_updates = 0
        self._rank = -1
        self._members: list[Member] | None = None  # of a generation that has no process group yet
        self._excepthook = sys.excepthook
        with _interrupts.ending_the_process():
            self._job = _native.Job.from_environment()
        self._job.kept = True
        try:
            self._meet()
            self._rebuild()
        except BaseException:
            self._job.kept = False
            raise

    # ---- For subclasses ----

    @abstractmethod
    def _holders(self) -> Sequence[Stateful]:
        """What a step may change outside its update, beside buffers and random state."""

    @abstractmethod
    def _release(self) -> None:
        """Lets go of all that uses the old process group. It may be called again."""

    @abstractmethod
    def _restore(self, members: Sequence[Member]) -> int:
        """Gives this rank the job's state, and returns the next step. A failure must harm none."""

    def _assign_ranks(self, members: Sequence[Member]) -> list[int]:
        """PyTorch's rank for each of the job's."""
        return list(range(len(members)))

    # ---- The user's calls ----

    def steps(self, total: int) -> Iterator[int]:
        """Yields the next step's number until `total` are done, and calls admit() before each."""
        self.admit()
        while self.next_step < total:
            begun = self._steps_begun
            yield self.next_step
            if self._has_ended:
                return
            if self._steps_begun == begun:
                raise RuntimeError("verbena: each turn of steps() must enter step()")
            self.admit()

    @contextlib.contextmanager
    def step(self, *, after: Callable[[], object] | None = None) -> Iterator[None]:
        """One whole step. If a rank is lost before the update, the step is rolled back and the
        error goes no further. `next_step` tells whether it committed.

        `after()` is the last part of a step that commits. The statistics have the step by then.
        """
        self._require_between_steps("step")
        if self._is_broken() or self._owes_admit:
            self.admit()
        snapshot = Snapshot(self.model, self._holders())
        self._steps_begun += 1
        self._is_in_step, self._has_committed = True, False
        try:
            with self._surviving():
                with _statistics.elastic_step(self._job, self.next_step):
                    with self._watching_updates():
                        yield
                    self._vote()
                if after:
                    after()
                self._was_cut_short = False
        finally:
            # An exception of this rank's own, which its program may yet catch.
            is_in_doubt = self._is_voting or not self._has_state
            if is_in_doubt and not self._has_ended and not self._job.has_failed():
                self._job.abort("an exception ended its step while the others may have gone on")
            self._is_in_step = self._is_voting = False
            self._open_updates = 0
            if not self._has_committed:
                snapshot.restore()
                self.optimizer.zero_grad()

    @contextlib.contextmanager
    def update(self) -> Iterator[None]:
        """Inside step(): votes, so that this block may change the weights. optimizer.step() is such
        a block by itself, if the optimizer has PyTorch's step hooks."""
        if not self._is_in_step:
            raise RuntimeError("verbena: update() can be called only inside a step")
        self._begin_update()
        yield
        self._end_update()

    def admit(self) -> None:
        """Collective, between steps: recovers from a failure, takes in the ranks that wait, and
        lets go of those that leave."""
        self._require_between_steps("admit")
        while True:  # each generation starts with one, so that joiners meet the others here
            if self._is_broken():
                self._rebuild()
            with self._surviving():
                generation = self._job.place()[0]
                dist.barrier()  # which Ctrl-C can end; it keeps the next wait short
                self._job.admit()
                if self._job.place()[0] == generation:
                    self._owes_admit = False
                    return
                self._meet()

    def reform(self) -> None:
        """Recovers from a failure outside step(). Without one, it first fails the other ranks."""
        self._require_between_steps("reform")
        if not self._is_broken():
            self._job.abort("it called reform()")
        self._rebuild()

    def should_leave(self) -> bool:
        """Whether this node is being preempted. A program that asks must call leave() itself."""
        return self._job.should_leave()

    def leave(self) -> None:
        """Leaves the job, at no cost in restarts, where the others call admit()."""
        self._require_between_steps("leave")
        while not self._has_ended:
            if self._is_broken():
                self._rebuild()
            with self._surviving():
                dist.barrier()
                self._job.leave()
                self._has_ended = True
        self.close()

    def close(self) -> None:
        """Destroys the process group, and waits for the other ranks to do so too."""
        self._has_ended = True
        if dist.is_initialized():
            dist.destroy_process_group()
        _plugin.was_destroyed_by_job = True
        self._job.close()

    # ---- A step ----

    @contextlib.contextmanager
    def _watching_updates(self) -> Iterator[None]:
        def before_update(_: object, arguments: Sequence[Any], named: dict[str, Any]) -> None:
            if any((*arguments[1:], named.get("closure"))) and not self._open_updates:
                raise ValueError("verbena: in an elastic step, the optimizer can take no closure")
            self._begin_update()

        with contextlib.ExitStack() as hooks:
            has_hooks = False
            with contextlib.suppress(AttributeError):  # it wraps other optimizers
                hooks.enter_context(self.optimizer.register_step_pre_hook(before_update))
                hooks.enter_context(
                    self.optimizer.register_step_post_hook(lambda *_: self._end_update())
                )
                has_hooks = True
            yield
        if not has_hooks and not self._has_committed and not self._is_broken():
            raise TypeError(
                "verbena: this optimizer has no step hooks: step it inside `with job.update():`"
            )

    def _vote(self) -> None:
        if self._has_committed:
            return
        if self._members is not None:  # the block has caught the error of its first vote
            raise RuntimeError("verbena: the ranks have agreed to run this step again")
        self._is_voting = True
        try:
            dist.barrier()
        except RuntimeError:
            if not self._job.has_failed():
                raise
            own = self._meet()[self._job.place()[1]]
            if own.next_step == self.next_step:
                self._is_voting = False
                raise
        self.next_step += 1
        self._is_voting, self._has_committed, self._was_cut_short = False, True, True

    def _begin_update(self) -> None:
        self._vote()
        self._open_updates += 1
        self._has_state = False  # until the update is whole, which ZeRO's may not be

    def _end_update(self) -> None:
        self._open_updates -= 1
        self._has_state = not self._open_updates

    # ---- Failures ----

    def _require_between_steps(self, call: str) -> None:
        if self._has_ended:
            raise RuntimeError(f"verbena: {call}(): this rank is no longer in the job")
        if self._is_in_step:
            raise RuntimeError(f"verbena: {call}() cannot be called inside a step")

    def _is_broken(self) -> bool:
        return self._members is not None or self._job.has_failed()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """Swallows an error that the generation's end explains."""
        try:
            yield
        except RuntimeError as error:
            if self._has_ended or not self._is_broken():
                raise
            _log.warning("step %d: re-forming after: %s", self.next_step, error)

    # ---- A new generation ----

    def _meet(self) -> list[Member]:
        """Re-forms if it must, and learns who is there. The old process groups stay, since the rest
        of a step may ask for its rank, but refuse all operations."""
        self._members = None
        for group in dist.distributed_c10d._world.pg_map:
            group.shutdown()
        while self._members is None:
            if self._job.has_failed():
                self._has_ended = True  # if this raises
                with _interrupts.ending_the_process():
                    self._job.reform()
                self._has_ended = False
            with self._surviving():
                own = Member(
                    self._has_state,
                    self.next_step,
                    self._rank,
                    self._is_voting,
                    self._was_cut_short,
                )
                self._members = _settle([Member(*row) for row in self._job.gather_numbers(own)])
        self._has_state = bool(self._members[self._job.place()[1]].has_state)
        return self._members

    def _destroy_process_group(self) -> None:
        if dist.is_initialized():
            self._release()
            dist.destroy_process_group()
            sys.excepthook = self._excepthook  # each init_process_group adds its rank to tracebacks
            gc.collect()  # the old buckets
        # Groups meet in the store under their numbers, and PyTorch counts one that failed to start.
        dist.distributed_c10d._world.group_count = 0

    def _rebuild(self) -> None:
        """Building a model draws random numbers, which the next step must not notice."""
        randomness = RandomState(device_of(self.model)) if self._rank >= 0 else None
        while self._is_broken():
            members = (
                self._members if self._members and not self._job.has_failed() else self._meet()
            )
            self._destroy_process_group()
            self._members = None
            ranks = self._assign_ranks(members)
            rank = ranks[self._job.place()[1]]
            _groups.adopt(self._job, ranks)
            with self._surviving():
                dist.init_process_group(
                    "verbena",
                    store=self._job.store(),
                    rank=rank,
                    world_size=len(ranks),
                    timeout=self._timeout,
                )
                self.next_step = self._restore(
                    [m for _, m in sorted(zip(ranks, members, strict=True))]
                )
                self._has_state, self._was_cut_short, self._rank = True, False, rank
        self._owes_admit = True
        if randomness:
            randomness.restore()

"""Elastic training in which a rank holds only a part of the state: HSDP, FSDP2 and ZeRO.

Sharding ties a model to its process groups, so each generation builds a new one, and fills it from
the survivors or else from a checkpoint. Both sources have these keys:

    model.NAME              a parameter or buffer
    optimizer.NAME          an object: its optimizer's state, with only the form of each tensor
    optimizer.NAME.FIELD    such a tensor
    rest                    an object: the optimizer's options, and all other state

A checkpoint has each object as a pickle.
"""

import contextlib
import copy
import ctypes
import logging
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, _redistribute

from . import _arguments
from ._elastic import ElasticJob, Member, furthest
from ._reshard import Shard, fetch, reshard, shard_of
from ._snapshot import Options, Stateful, device_of
from ._transfer import set_tensors_aside

_log = logging.getLogger("verbena")

Tensors = dict[str, torch.Tensor]
Objects = dict[str, Any]


def _form_of(value: Any) -> tuple[Any, ...]:
    """Plain tuples, so that a checkpoint names no class of ours."""
    if isinstance(value, torch.Tensor):
        return "tensor", tuple(value.shape), value.dtype, value.is_cpu
    return "object", value


def _portable(owner: str, state: Any) -> Any:
    """A joiner gets such state pickled, from any one rank. A shard in it would be that rank's."""
    try:
        with Path(os.devnull).open("wb") as nowhere:
            tensors = set_tensors_aside(state, nowhere, lambda _: True)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(f"verbena: {owner} cannot be pickled: {error}") from error
    if any(isinstance(tensor, DTensor) for tensor in tensors):
        raise ValueError(
            "verbena: only the model's tensors, and those directly in the state of the job's "
            f"optimizer, may be sharded, but {owner} holds a DTensor"
        )
    return state


def _forget_meshes() -> None:
    """DTensor caches what it has worked out by the mesh, and meshes of one shape count as equal.
    A hit would hand out an earlier generation's mesh, in which this rank had another place."""
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    _redistribute._gen_transform_infos.cache_clear()
    # PyTorch 2.8 has neither of these.
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()
    getattr(_redistribute, "clear_redistribute_planner_cache", lambda: None)()


def _return_free_memory() -> None:
    """Training leaves glibc's heap with many free gaps that stay resident. A new generation's
    objects split them, so its tensors no longer fit there, and the heap would grow beside them."""
    ctypes.CDLL(None).malloc_trim(0)


class _Held(NamedTuple):
    """The state that an ended generation left on this rank."""

    shards: dict[str, Shard]
    objects: Objects


class ShardedElastic(ElasticJob):
    """Joins the job, in place of init_process_group.

    Each generation gets a new default process group, and calls `build()`. That gives the sharded
    model, its optimizer, and any more objects with state, such as a scheduler; `built` has them.
    """

    built: Sequence[Any] = ()

    def __init__(
        self,
        build: Callable[[], Sequence[Any]],
        *,
        checkpoints: str | os.PathLike[str] | None = None,
        extra_state: Sequence[Stateful] = (),
        timeout: timedelta | None = None,
    ) -> None:
        _arguments.check_build(build)
        _arguments.check_extra_state(extra_state)
        self._build, self._extra_state = build, extra_state
        self._checkpoints = None if checkpoints is None else Path(checkpoints)
        if self._checkpoints:  # a bad path fails now, and not at the first save()
            self._checkpoints.mkdir(parents=True, exist_ok=True)
        self._held: _Held | None = None
        self._is_new = False  # the model has not yet run a step
        super().__init__(0, timeout)

    @contextlib.contextmanager
    def step(self, *, after: Callable[[], object] | None = None) -> Iterator[None]:
        with super().step(after=after):
            yield
        if self._is_new:  # FSDP2 and optimizers make many of their objects only in the first step
            self._is_new = False
            self._state()  # what cannot be recovered is refused now, and not at a failure
            _return_free_memory()

    def save(self) -> bool:
        """Collective, between steps: writes a checkpoint. False if a failure kept it from that."""
        self._require_between_steps("save")
        if self._checkpoints is None:
            raise ValueError("verbena: save() needs the folder `checkpoints`")
        if not self._is_broken():
            with self._surviving():
                # Writing over a whole one could leave none.
                if self._newest_checkpoint() != self.next_step:
                    tensors, objects = self._state()
                    pickles = {key: pickle.dumps(item) for key, item in objects.items()}
                    dcp.save(tensors | pickles, checkpoint_id=self._folder(self.next_step))  # type: ignore[attr-defined]
                return True
        return False

    def _holders(self) -> Sequence[Stateful]:
        return [*self.built[2:], *self._extra_state, Options(self.optimizer)]

    def _assign_ranks(self, members: Sequence[Member]) -> list[int]:
        """A joiner takes a lost rank's place, so that the survivors' shards stay where they are."""
        kept: dict[int, int] = {}  # from PyTorch's ranks to the job's
        for index, member in enumerate(members):
            if 0 <= member.former_rank < len(members):
                kept.setdefault(member.former_rank, index)
        ranks = {index: rank for rank, index in kept.items()}
        free = (rank for rank in count() if rank not in kept)
        return [ranks[index] if index in ranks else next(free) for index in range(len(members))]

    # ---- The state, by key ----

    def _optimized(self) -> Iterator[tuple[str, torch.Tensor, dict[Any, Any]]]:
        """The key of each parameter that this rank updates, and the optimizer's table of states."""
        local = getattr(self.optimizer, "optim", self.optimizer)  # ZeRO's
        for group in local.param_groups:
            for weight in group["params"]:
                yield f"optimizer.{self._names[weight]}", weight, local.state

    def _model_state(self) -> tuple[Tensors, dict[str, Any]]:
        state = self.model.state_dict()
        others = {name: v for name, v in state.items() if not isinstance(v, torch.Tensor)}
        return {f"model.{name}": v for name, v in state.items() if name not in others}, others

    def _state(self) -> tuple[Tensors, Objects]:
        tensors, others = self._model_state()
        holders = [_portable(f"this {type(h).__name__}", h.state_dict()) for h in self._holders()]
        objects: Objects = {"rest": (_portable("the model's extra state", others), holders)}
        for key, weight, states in self._optimized():
            state = states.get(weight, {})
            objects[key] = _portable(key, {field: _form_of(v) for field, v in state.items()})
            for field, value in state.items():
                if isinstance(value, DTensor) and value.shape != weight.shape:
                    raise ValueError(f"verbena: {key}.{field} is sharded unlike its parameter")
                if isinstance(value, torch.Tensor):
                    tensors[f"{key}.{field}"] = value
        return tensors, objects

    def _object_keys(self) -> list[str]:
        return ["rest", *(key for key, _, _ in self._optimized())]

    def _make_room(self, objects: Objects, held: Mapping[str, Shard]) -> Tensors:
        """Gives the optimizer its states, and returns all tensors that are to be filled. A held
        shard that fits serves as it is."""
        tensors, _ = self._model_state()
        for key, weight, states in self._optimized():
            states.pop(weight, None)
            for field, (kind, *form) in objects[key].items():
                if kind == "object":
                    states[weight][field] = form[0]
                    continue
                shape, dtype, is_cpu = form
                if shape == weight.shape:
                    tensor = _shaped_like(weight, dtype, held.get(f"{key}.{field}"))
                else:
                    tensor = torch.empty(
                        shape, dtype=dtype, device="cpu" if is_cpu else weight.device
                    )
                states[weight][field] = tensors[f"{key}.{field}"] = tensor
        return tensors

    def _load_rest(self, objects: Objects) -> None:
        others, states = objects["rest"]
        holders = self._holders()
        if len(states) != len(holders):
            raise ValueError(  # neither count has the optimizer's options
                f"verbena: the saved state is of {len(states) - 1} objects beside the model and "
                f"the optimizer, but build() and extra_state give {len(holders) - 1}"
            )
        if others:
            self.model.load_state_dict(others, strict=False)
        for holder, state in zip(holders, states, strict=True):
            holder.load_state_dict(state)

    # ---- From one generation to the next ----

    def _release(self) -> None:
        if not self.built:
            return
        if self._has_state and self._held is None:
            tensors, objects = self._state()
            # extra_state lives on, so build() or load_state_dict() may change it in place. Each
            # step makes such a copy too, so this one does not raise the peak of memory.
            objects["rest"] = copy.deepcopy(objects["rest"])
            self._held = _Held({key: shard_of(tensor) for key, tensor in tensors.items()}, objects)
        self.optimizer.zero_grad()
        self.built = ()
        del self.model, self.optimizer, self._names

    def _build_anew(self) -> None:
        _forget_meshes()
        try:
            self.built = self._build()
        except Exception:  # PyTorch's errors for a mesh that does not fit name no size
            _log.warning("build() has failed in a job of %d ranks", dist.get_world_size())
            raise
        _arguments.check_built(self.built)
        self.model, self.optimizer = self.built[:2]
        self._names: dict[torch.Tensor, str] = {
            w: name for name, w in self.model.named_parameters()
        }
        groups = self.optimizer.param_groups
        if any(weight not in self._names for group in groups for weight in group["params"]):
            raise ValueError(
                "verbena: the optimizer has a parameter that is not the model's. Sharding "
                "replaces the parameters, so make the optimizer in build(), after fully_shard()"
            )

    def _restore(self, members: Sequence[Member]) -> int:
        reached, first = max(member.next_step for member in members), members[furthest(members)]
        if not self._has_state:
            self.next_step = reached  # so that a joiner knows what is lost, if it is left alone
        self._is_new = True
        _return_free_memory()
        self._build_anew()
        if first.has_state and self._fill_from_peers(members):
            step = first.next_step
        else:
            if first.has_state and not reached:
                self._build_anew()  # that attempt has emptied the optimizer's first state
            step = self._fill_from_checkpoint(reached)
        self._held = None
        _return_free_memory()
        return step

    def _fill_from_peers(self, members: Sequence[Member]) -> bool:
        held = self._held or _Held({}, {})
        objects, own = dict(held.objects), dist.get_rank()
        # A failure may have kept some ranks from the scheduler's step, say, and not others.
        if own != furthest(members) and (members[own].was_cut_short or not self._has_state):
            objects.pop("rest", None)
        if not fetch(objects, self._object_keys(), device_of(self.model)):
            return False
        wanted = self._make_room(objects, held.shards)
        if not reshard(held.shards, {key: shard_of(tensor) for key, tensor in wanted.items()}):
            return False
        self._load_rest(objects)
        return True

    # ---- Checkpoints ----

    def _folder(self, step: int) -> Path:
        assert self._checkpoints
        return self._checkpoints / f"step-{step}"

    def _newest_checkpoint(self) -> int | None:
        """As rank 0 sees it. A checkpoint is whole once it has its metadata."""
        newest: list[int | None] = [None]
        if self._checkpoints and dist.get_rank() == 0:
            names = (path.parent.name for path in self._checkpoints.glob("step-*/.metadata"))
            newest[0] = max(
                (int(n[5:]) for n in names if re.fullmatch(r"step-\d+", n)), default=None
            )
        dist.broadcast_object_list(newest)
        return newest[0]

    def _fill_from_checkpoint(self, reached: int) -> int:
        step = self._newest_checkpoint()
        if step is None:
            if reached:
                raise ValueError(
                    f"verbena: a part of the state of step {reached} is lost, since it had no "
                    "replica, and there is no checkpoint: pass `checkpoints`, and call save()"
                )
            return 0
        if reached > step:
            _log.warning("a shard had no replica: going back from step %d to %d", reached, step)
        elif dist.get_rank() == 0:
            _log.warning("step %d: going on from the checkpoint %s", step, self._folder(step))
        self._held, self._has_state = None, False  # for room
        pickles = dict.fromkeys(self._object_keys(), b"")
        dcp.load(pickles, checkpoint_id=self._folder(step))  # type: ignore[attr-defined]
        objects = {key: pickle.loads(pickled) for key, pickled in pickles.items()}
        dcp.load(self._make_room(objects, {}), checkpoint_id=self._folder(step))  # type: ignore[attr-defined]
        self._load_rest(objects)
        return step


def _shaped_like(weight: torch.Tensor, dtype: torch.dtype, held: Shard | None) -> torch.Tensor:
    if held is None or held.box != shard_of(weight).box:
        return torch.empty_like(weight, dtype=dtype)
    if not isinstance(weight, DTensor):
        return held.tensor
    tensor: torch.Tensor = DTensor.from_local(
        held.tensor,
        weight.device_mesh,
        weight.placements,
        shape=weight.shape,
        stride=weight.stride(),
    )
    return tensor

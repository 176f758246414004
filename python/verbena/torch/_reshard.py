"""Gives each rank the shards and the objects that it lacks, from whichever ranks hold them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ._transfer import spread

T = TypeVar("T")
Box = tuple[range, ...]  # a part of a whole tensor: its indices in each dimension


class Shard(NamedTuple):
    box: Box
    tensor: torch.Tensor

    def part(self, box: Box) -> torch.Tensor:
        pairs = zip(box, self.box, strict=True)
        return self.tensor[tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)]


class Piece(NamedTuple):
    giver: int
    key: str
    box: Box


def shard_of(tensor: torch.Tensor) -> Shard:
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return Shard(tuple(map(range, tensor.shape)), tensor)
    (chunk,) = tensor.__create_chunk_list__()
    spans = zip(chunk.offsets, chunk.sizes, strict=True)
    return Shard(tuple(range(start, start + size) for start, size in spans), tensor.to_local())


def _overlap(one: Box, other: Box) -> Box:
    pairs = zip(one, other, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def _around(box: Box, hole: Box) -> Iterator[Box]:
    """What is left of the box without a hole that lies inside it."""
    for axis, (whole, gap) in enumerate(zip(box, hole, strict=True)):
        for side in range(whole.start, gap.start), range(gap.stop, whole.stop):
            if side:
                yield (*hole[:axis], side, *box[axis + 1 :])


def plan(wanted: Mapping[str, Box], offers: list[dict[str, Box]], own: int) -> list[Piece] | None:
    """None if some elements are nowhere. A rank looks at home first, and then at those after it,
    which spreads the takers over the replicas."""
    pieces = []
    for key, whole in wanted.items():
        missing = [whole] if all(whole) else []
        for giver in (*range(own, len(offers)), *range(own)):
            if not missing:
                break
            if (offer := offers[giver].get(key)) is None:
                continue
            still_missing: list[Box] = []
            for box in missing:
                if all(found := _overlap(box, offer)):
                    pieces.append(Piece(giver, key, found))
                    still_missing += _around(box, found)
                else:
                    still_missing.append(box)
            missing = still_missing
        if missing:
            return None
    return pieces


def _gather(own: T) -> list[T]:
    everyone = [own] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


def fetch(objects: dict[str, Any], wanted: Sequence[str], device: torch.device) -> bool:
    """Collective: adds the wanted objects that this rank lacks. False on all if one is nowhere."""
    lacked = [key for key in wanted if key not in objects]
    have: dict[str, list[int]] = defaultdict(list)
    lack: dict[str, list[int]] = defaultdict(list)
    for rank, (offers, requests) in enumerate(_gather((list(objects), lacked))):
        for key in offers:
            have[key].append(rank)
        for key in requests:
            lack[key].append(rank)
    if lack.keys() - have.keys():
        return False

    def select(keys: list[str]) -> dict[str, Any]:
        return {key: objects[key] for key in keys}

    # Objects that go between the same ranks travel together.
    routes: dict[tuple[tuple[int, ...], ...], list[str]] = defaultdict(list)
    for key, takers in lack.items():
        routes[tuple(have[key]), tuple(takers)].append(key)
    for (givers, receivers), keys in routes.items():
        spread(partial(select, keys), objects.update, givers, receivers, device)
    return True


def reshard(held: Mapping[str, Shard], wanted: Mapping[str, Shard]) -> bool:
    """Collective. False on all ranks, with nothing written, if any cannot be served."""
    own = dist.get_rank()
    offers = _gather({key: shard.box for key, shard in held.items()})
    pieces = plan({key: shard.box for key, shard in wanted.items()}, offers, own)
    requests = _gather(pieces and [piece for piece in pieces if piece.giver != own])
    if pieces is None or None in requests:
        return False

    transfers = [
        dist.isend(held[key].part(box), taker)
        for taker, request in enumerate(requests)
        for giver, key, box in request or ()
        if giver == own
    ]
    for giver, key, box in pieces:
        if giver == own:
            wanted[key].part(box).copy_(held[key].part(box))
        else:
            transfers.append(dist.irecv(wanted[key].part(box), giver))
    for transfer in filter(None, transfers):
        transfer.wait()
    return True

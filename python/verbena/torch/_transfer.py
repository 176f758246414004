"""Sends state from ranks that have it to ranks that lack it, with its tensors as tensors."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist


def _send(state: object, peer: int) -> None:
    """Tensors go from where they lie. Only what is around them is pickled."""
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if type(item) is not torch.Tensor or item.layout != torch.strided or item.is_quantized:
                return None
            tensors.append(item.detach())
            return len(tensors) - 1

    file = io.BytesIO()
    Pickler(file).dump(state)
    dist.send_object_list([file.getvalue(), [(t.shape, t.dtype, t.is_cpu) for t in tensors]], peer)
    for tensor in tensors:
        dist.send(tensor, peer)


def _receive(peer: int, device: torch.device) -> Any:
    """Into new tensors, so that a failure leaves this rank's own state whole."""
    message: list[Any] = [None, None]
    dist.recv_object_list(message, peer)
    pickled, forms = message
    tensors = [
        torch.empty(shape, dtype=dtype, device="cpu" if is_cpu else device)
        for shape, dtype, is_cpu in forms
    ]
    for tensor in tensors:
        dist.recv(tensor, peer)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> torch.Tensor:
            return tensors[index]

    return Unpickler(io.BytesIO(pickled)).load()


def spread(
    give: Callable[[], object],
    take: Callable[[Any], object],
    have: Sequence[int],
    lack: Sequence[int],
    device: torch.device,
) -> None:
    """In each round, every rank that has the state gives it to one that has not.

    All ranks pass the same `have` and `lack`. What was on a GPU arrives on `device`.
    """
    own = dist.get_rank()
    while lack:
        takers, lack = lack[: len(have)], lack[len(have) :]
        for giver, taker in zip(have, takers, strict=False):
            if own == giver:
                _send(give(), taker)
            elif own == taker:
                take(_receive(giver, device))
        have = [*have, *takers]

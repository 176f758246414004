"""Sends state from ranks that have it to ranks that lack it, with its tensors as tensors."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import IO, Any

import torch
import torch.distributed as dist


def set_tensors_aside(
    state: object, file: IO[bytes], chosen: Callable[[torch.Tensor], bool]
) -> list[torch.Tensor]:
    """Pickles the state without the chosen tensors, and returns those, each once."""
    indices: dict[torch.Tensor, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, torch.Tensor) or not chosen(item):
                return None
            return indices.setdefault(item, len(indices))

    Pickler(file).dump(state)
    return list(indices)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not is_special


def _memory_order(tensor: torch.Tensor) -> list[int]:
    """Its dimensions, outermost first. The receiver keeps that order, since a fused optimizer takes
    for granted that its state is laid out as the weight is, such as channels_last."""
    return sorted(range(tensor.ndim), key=lambda d: (-tensor.stride(d), -tensor.size(d)))


def _send(state: object, peer: int) -> None:
    """Tensors go from where they lie. Only what is around them is pickled."""
    file = io.BytesIO()
    tensors = set_tensors_aside(state, file, _is_plain)
    forms = [(t.shape, _memory_order(t), t.dtype, t.is_cpu, t.requires_grad) for t in tensors]
    dist.send_object_list([file.getvalue(), forms], peer)
    for tensor in tensors:
        dist.send(tensor.detach().resolve_conj().permute(_memory_order(tensor)), peer)


def _receive(peer: int, device: torch.device) -> Any:
    """Into new tensors, so that a failure leaves this rank's own state whole."""
    message: list[Any] = [None, None]
    dist.recv_object_list(message, peer)
    pickled, forms = message
    tensors = []
    for shape, order, dtype, is_cpu, requires_grad in forms:
        tensor = torch.empty_permuted(shape, order, dtype=dtype, device="cpu" if is_cpu else device)
        dist.recv(tensor.permute(order), peer)
        tensors.append(tensor.requires_grad_(requires_grad))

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

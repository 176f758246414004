"""Steps, their statistics, and the counters."""

import contextlib
from collections.abc import Iterator

from . import _native
from ._groups import current_job

_in_elastic_step = False


@contextlib.contextmanager
def _marked(job: _native.Job, number: int) -> Iterator[None]:
    job.step_begin(number)
    try:
        yield
    finally:
        if not job.is_closed():
            job.step_end()


@contextlib.contextmanager
def elastic_step(job: _native.Job, number: int) -> Iterator[None]:
    """Steps do not nest, so a program's own mark inside this one does nothing."""
    global _in_elastic_step
    with _marked(job, number):
        _in_elastic_step = True
        try:
            yield
        finally:
            _in_elastic_step = False


@contextlib.contextmanager
def step(number: int) -> Iterator[None]:
    """Marks a step of this rank. VERBENA_STEP_STATS or VERBENA_TRACE_LEVEL has it recorded."""
    if not 0 <= number < 2**64:
        raise ValueError(f"verbena: a step's number is from 0 to 2**64 - 1, and not {number}")
    with contextlib.nullcontext() if _in_elastic_step else _marked(current_job(), number):
        yield


def step_stats(*, run_metadata: bool = False) -> bytes:
    """The last recorded step, as a serialized tensorflow.StepStats or tensorflow.RunMetadata."""
    return current_job().step_stats(run_metadata)


def counters() -> dict[str, int]:
    """This rank's totals over all groups, by the names in vb_counters."""
    return current_job().counters()

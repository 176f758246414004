"""A plugin for pytest (-p stand_in) that makes torch.cuda work on the simulated driver, as far as
the tests need it. It runs no code of PyTorch's CUDA build, so it shows only that the backend keeps
the rules of streams and of the allocator as they are modelled here."""

import contextlib
import ctypes
import os

# PyTorch looks for CUDA once, when it is imported.
ctypes.CDLL(os.environ["STAND_IN_LIBRARY"], ctypes.RTLD_GLOBAL)

import torch  # noqa: E402
from torch import accelerator  # noqa: E402

CYCLES_PER_US = 4000
driver = ctypes.CDLL("libcuda.so.1")


def call_on_current_stream(function, *arguments):
    stream = accelerator.current_stream()
    stream.query()  # which gives this thread a context
    assert function(ctypes.c_void_p(stream.stream_id), *arguments) == 0


def sleep(cycles):
    microseconds = ctypes.c_void_p(cycles // CYCLES_PER_US)
    call_on_current_stream(driver.cuLaunchHostFunc, ctypes.CDLL(None).usleep, microseconds)


@contextlib.contextmanager
def on_stream(stream):
    previous = accelerator.current_stream()
    accelerator.set_stream(stream or previous)
    try:
        yield
    finally:
        accelerator.set_stream(previous)


@contextlib.contextmanager
def capture(graph):
    with on_stream(stream := torch.Stream()):
        call_on_current_stream(driver.cuStreamBeginCapture_v2, 0)
        yield
        handle, captured = ctypes.c_void_p(stream.stream_id), ctypes.c_void_p()
        assert driver.cuStreamEndCapture(handle, ctypes.byref(captured)) == 0


def device_count():
    count = ctypes.c_int()
    assert driver.cuInit(0) == driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    return count.value


def resize_storage(storage, size, resize_on_host=torch.UntypedStorage.resize_):
    (torch.ops.stand_in.resize_storage if storage.is_cuda else resize_on_host)(storage, size)
    return storage


def move_storage(storage, *, device):
    return torch.empty(0, dtype=torch.uint8).set_(storage).to(device).untyped_storage()


vars(torch.cuda).update(
    _lazy_init=lambda: None,
    _sleep=sleep,
    CUDAGraph=object,
    Event=torch.Event,
    Stream=torch.Stream,
    current_device=accelerator.current_device_index,
    current_stream=accelerator.current_stream,
    default_stream=lambda: torch.Stream(0, accelerator.current_device_index(), 1),
    device_count=device_count,
    get_allocator_backend=lambda: "native",
    get_device_capability=lambda device: (9, 0),
    get_rng_state=lambda device: torch.empty(0),  # random numbers come from the CPU
    graph=capture,
    is_available=lambda: True,
    is_current_stream_capturing=lambda: False,
    is_initialized=lambda: True,
    manual_seed_all=lambda seed: None,
    set_device=accelerator.set_device_index,
    set_rng_state=lambda state, device: None,
    stream=on_stream,
    synchronize=accelerator.synchronize,
)
torch.backends.cuda.is_built = lambda: True
torch._C._cuda_hasPrimaryContext = torch.ops.stand_in.has_context
torch.UntypedStorage.resize_ = resize_storage
torch.UntypedStorage.to = move_storage

"""Rank 1 never comes to an allreduce, and rank 0 asks PyTorch's debug server what is going on.

Run it under `unshare --net`, since that server listens on every address. Rank 2 has no Verbena.
"""

import os
import re
import socket
import subprocess
import time
import urllib.request
from html import unescape

import torch
import torch.distributed as dist
from torch.distributed import debug

PORT = 25999


def page(path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{PORT}{path}", timeout=100) as response:
        return unescape(response.read().decode())


def await_listener():
    deadline = time.monotonic() + 100
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", PORT)) == 0:
                return
        time.sleep(0.05)
    raise TimeoutError("the debug server does not listen")


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    socket.gethostname = lambda: "127.0.0.1"
    children = []
    for rank in (1, 2, 0):
        if rank == 0 or not (child := os.fork()):
            break
        children.append(child)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", WORLD_SIZE="3", RANK=str(rank))
    os.environ["no_proxy"] = "*"

    dist.init_process_group("gloo")
    debug.start_debug_server(PORT)
    pair = dist.new_group([0, 1], backend="verbena")
    store = dist.distributed_c10d._get_default_store()
    store.set(f"serving {rank}", "")
    if rank == 0:
        store.wait(["serving 1", "serving 2"])
        work = dist.all_reduce(torch.ones(7), group=pair, async_op=True)
        await_listener()
        dumps = page("/fr_trace_json")
        print(re.findall(r'"profiling_name": "(verbena.*)"', dumps), dumps.count('"pg_config"'))
        print(re.findall(r"verbena:\w+|\{1\}", page("/fr_trace")))
        store.set("asked", "")
        work.wait()
    store.wait(["asked"])
    if rank == 1:
        dist.all_reduce(torch.ones(7), group=pair)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        debug.stop_debug_server()
        print([os.waitpid(child, 0)[1] for child in children])


if __name__ == "__main__":  # from Python 3.14, the server's process imports this file
    main()

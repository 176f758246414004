"""Two ranks, of which rank 1 ends in the way that the first argument names."""

import os
import signal
import sys

import torch.distributed as dist
import verbena.torch

ending, store = sys.argv[1:]
child = os.fork()
dist.init_process_group("verbena", f"file://{store}", rank=0 if child else 1, world_size=2)
tensor = verbena.torch.empty(1).fill_(1)
subgroup = dist.new_group() if ending == "cleans up" else None
merges = ending == "forgets two jobs"
merged = dist.group.WORLD.merge_remote_group(dist.FileStore(f"{store}2"), 2) if merges else None


def listen(posted):
    try:
        dist.irecv(tensor, 0).get_future().add_done_callback(lambda _: listen(posted + 1))
    except RuntimeError as error:
        print(f"after {posted} receive: {error}")
        dist.FileStore(f"{store}2").set("refused", "")


if child:
    try:
        if ending == "cleans up":
            dist.recv(tensor, 1)
            dist.send(tensor, 1)
        elif ending.startswith("forgets"):
            dist.all_reduce(tensor)
        elif ending == "listens":
            dist.FileStore(f"{store}2").wait(["refused"])
        elif ending.startswith("exits"):
            os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # as if it computed until then
            dist.all_reduce(tensor)
        else:
            dist.recv(tensor, 1)
    except dist.DistBackendError as error:
        print(f"rank 0: {error}")
    dist.destroy_process_group()
    if merged:
        merged.shutdown()
    print(f"rank 1 ended with status {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}")
elif ending.startswith("forgets"):
    future = dist.all_reduce(tensor, async_op=True).get_future()
    future.then(lambda done: print(f"the hook saw {done.value()[0].item()}"))
elif ending == "listens":
    listen(0)
elif ending == "exits":
    raise SystemExit(3)
elif ending == "exits and destroys":
    try:
        sys.exit("no data")
    finally:
        dist.destroy_process_group()
elif ending == "cleans up":
    try:
        sys.exit(4)
    finally:
        dist.destroy_process_group(subgroup)
        dist.send(tensor, 0)
        dist.recv(tensor, 0)
        print("the cleanup ran to its end")
elif ending == "raises":
    raise KeyError
else:
    os.kill(os.getpid(), signal.SIGKILL)

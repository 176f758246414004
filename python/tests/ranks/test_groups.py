"""Making and destroying process groups."""

import contextlib
import os
import time
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import verbena.torch
from torch.distributed.device_mesh import init_device_mesh


def sum_of_ranks(group=None):
    dist.all_reduce(tensor := torch.tensor([dist.get_rank()]), group=group)
    return tensor.item()


def progress_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has just ended
            names.append((task / "comm").read_text())
    return names.count("vb-progress\n")


def await_progress_threads(count):
    """A separate job closes in the background."""
    deadline = time.monotonic() + 100
    while progress_threads() != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_subgroups_share_the_pool_and_the_thread(fresh_rank):
    lists = [[0, 1], [1, 2], [1, 2], [2], [0, 1, 2]]
    groups = [dist.new_group(ranks) for ranks in lists]
    own = [
        (ranks, group) for ranks, group in zip(lists, groups, strict=True) if fresh_rank in ranks
    ]
    for ranks, group in own:
        before = verbena.torch.counters()["operations"]
        assert sum_of_ranks(group) == sum(ranks)
        assert verbena.torch.counters()["operations"] == before + 1
        dist.broadcast(tensor := torch.tensor([fresh_rank]), ranks[-1], group)
        assert tensor.item() == ranks[-1]
        verbena.torch.monitored_barrier(group)
    assert progress_threads() == 1


def test_a_group_has_the_store_and_the_options_that_gloos_has(fresh_rank):
    group = dist.new_group([0, 1, 2])
    dist.distributed_c10d._get_process_group_store(group).set(key := str(fresh_rank), "set")
    if torch.__version__ >= "2.10":
        assert group.get_group_store().check([key])
        options = group._get_backend(torch.device("cpu")).options
        assert (options.group_name, options.global_ranks_in_group) == (group.group_name, [0, 1, 2])


def test_only_members_need_to_make_a_group(fresh_rank):
    for _ in range(2 if fresh_rank else 0):
        group = dist.new_group([1, 2], use_local_synchronization=True)
        assert sum_of_ranks(group) == 3
        dist.destroy_process_group(group)
        with pytest.raises(RuntimeError, match="has been destroyed"):
            group.allreduce([torch.ones(1)])
    assert sum_of_ranks() == 3


@pytest.mark.skipif(torch.__version__ < "2.12", reason="sort_ranks came later")
def test_a_group_keeps_the_order_that_it_was_given(fresh_rank):
    group = dist.new_group([2, 0, 1], sort_ranks=False)
    dist.all_gather_single(order := torch.empty(3), torch.tensor([1.0 * fresh_rank]), group)
    assert order.tolist() == [2, 0, 1]


def test_destroying_waits_for_pending_collectives(fresh_rank):
    work = dist.all_reduce(tensor := torch.ones(1 << 20), async_op=True)
    dist.destroy_process_group()
    assert work.is_completed() and tensor.eq(3).all()


def test_destroying_gives_up_a_receive_that_nobody_answers(fresh_rank, meet):
    work = dist.irecv(torch.ones(1))
    meet()
    dist.destroy_process_group()
    with pytest.raises(dist.DistBackendError, match="destroyed with operations pending"):
        work.wait()


def test_a_standing_receive_does_not_abort_the_job(fresh_rank, meet):
    """The others are still at work when rank 0 gives its receive up."""
    pair = dist.new_group([1, 2])
    if fresh_rank == 0:
        work = dist.irecv(torch.ones(1), 1)
        work.get_future().add_done_callback(lambda _: meet())
    else:
        meet()
        assert sum_of_ranks(pair) == 3
    dist.destroy_process_group()


def test_beside_another_default_backend(monkeypatch):
    monkeypatch.setenv("VERBENA_MIN_REPLICAS", "3")
    dist.init_process_group("gloo")
    pair, inner = dist.new_group([1, 2], backend="verbena"), dist.new_group([2], backend="verbena")
    if dist.get_rank():
        assert sum_of_ranks(pair) == 3
    if dist.get_rank() == 2:
        assert sum_of_ranks(inner) == 2 and progress_threads() == 1
    dist.destroy_process_group()


def test_as_the_backend_of_one_device():
    dist.init_process_group("cpu:verbena,cuda:gloo")
    assert sum_of_ranks() == 3 and verbena.torch.counters()["operations"] == 1
    dist.destroy_process_group()


def test_as_the_backend_of_two_devices_beside_another():
    dist.init_process_group("cpu:verbena,cuda:verbena,xpu:gloo")
    assert sum_of_ranks() == sum_of_ranks(dist.new_group()) == 3
    job = verbena.torch._groups.current_job()
    dist.destroy_process_group()
    assert job.is_closed()


def test_in_gloos_place(monkeypatch):
    monkeypatch.setenv("VERBENA_TORCH_DEFAULT", "1")
    dist.init_process_group("gloo")
    groups = [None, dist.new_group(), dist.new_group(backend="gloo")]
    assert [sum_of_ranks(group) for group in groups] == [3] * 3
    assert verbena.torch.counters()["operations"] == 3
    assert {dist.get_backend(group) for group in groups} == {"gloo"}
    dist.monitored_barrier()
    dist.destroy_process_group()


def test_a_job_whose_store_is_on_loopback_listens_only_there():
    def listeners():
        own = {os.readlink(link) for link in Path("/proc/self/fd").iterdir() if link.exists()}
        tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
        rows = [line.split() for table in tables for line in table]
        return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}

    before = listeners()
    dist.init_process_group("verbena")
    assert {address.partition(":")[0] for address in listeners() - before} == {"0100007F"}
    dist.destroy_process_group()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="backends could not be split before")
def test_with_a_device_id(gpu):
    """PyTorch then makes a mesh's groups by splitting."""
    dist.init_process_group("verbena", device_id=gpu)
    rank = dist.get_rank()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        dist.barrier()
    assert stream.query()

    mesh = init_device_mesh("cuda", (1, 3), mesh_dim_names=("replicate", "shard"))
    assert [sum_of_ranks(group) for group in mesh.get_all_groups()] == [rank, 3]
    pair = dist.new_group([1, 2])
    if rank:
        assert sum_of_ranks(pair) == 3
    shares_options = torch.__version__ < "2.10"  # PyTorch writes a split's into its parent's
    for _ in range(2):
        ends = dist.split_group(split_ranks=[[0, 2]], timeout=timedelta(seconds=77))
        if rank != 1:
            assert sum_of_ranks(ends) == 2
            assert sum_of_ranks(dist.split_group(ends, [[0], [1]])) == rank
            assert shares_options or ends._get_backend(gpu).options._timeout.seconds == 77
            dist.destroy_process_group(ends)
    assert shares_options or dist.group.WORLD._get_backend(gpu).options._timeout.seconds != 77
    dist.destroy_process_group()


def store_for(name):
    return dist.PrefixStore(name, next(dist.rendezvous("env://"))[0])


def gathered(group, number):
    group.allgather([numbers := list(torch.zeros(group.size()))], [torch.tensor(number)]).wait()
    return sorted(map(int, numbers))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="groups could not be merged before")
def test_the_groups_of_different_jobs_merge(meet, monkeypatch, tmp_path):
    """Ranks 0 and 1 are one job, and rank 2 is another."""
    process = float(os.environ["RANK"])
    job, rank = divmod(int(process), 2)

    monkeypatch.setenv("VERBENA_JOB_ID", f"job {job}")
    monkeypatch.setenv("VERBENA_STEP_STATS", str(tmp_path))
    monkeypatch.setenv("VERBENA_MAX_REPLICAS", "2")
    monkeypatch.setenv("VERBENA_MAX_RESTARTS", str(job))

    def start_job():
        dist.init_process_group(
            "verbena", store=store_for(f"job {job}"), rank=rank, world_size=2 - job
        )
        return dist.group.WORLD

    world, store = start_job(), store_for("merge")
    merged = world.merge_remote_group(store, 3, timedelta(seconds=77), "both", "described")
    assert gathered(merged, process) == [0, 1, 2] and progress_threads() == 2
    assert (merged.name(), merged.group_name, merged.group_desc) == ("verbena", "both", "described")
    timeouts = [
        group._get_backend(torch.device("cpu")).options._timeout for group in (merged, world)
    ]
    assert timeouts == [timedelta(seconds=77), dist.default_pg_timeout]
    with pytest.raises(RuntimeError, match="needs a store or a prefix of its own"):
        world.merge_remote_group(store, 3)

    dist.barrier()
    dist.destroy_process_group()
    monkeypatch.delenv("VERBENA_STEP_STATS")
    world = start_job()
    assert gathered(merged, process) == [0, 1, 2] and verbena.torch.counters()["operations"] == 0
    meet()
    merged.abort()
    merged.shutdown()
    assert gathered(world, process) == [[0, 1], [2]][job]
    await_progress_threads(1)
    assert len(list(tmp_path.glob("*.step_stats.pb"))) == 1
    dist.destroy_process_group()


@pytest.mark.skipif(not find_spec("torch.distributed._dist2"), reason="only 2.9 to 2.13 have it")
@pytest.mark.parametrize("name, default", [("verbena", "0"), ("gloo", "1"), ("gloo", "0")])
def test_pytorchs_experimental_interface(monkeypatch, name, default):
    from torch.distributed import _dist2

    monkeypatch.setenv("VERBENA_TORCH_DEFAULT", default)
    group = _dist2.new_group(name, timedelta(seconds=100), "cpu")
    assert group.name() == ("verbena" if default == "1" else name)
    assert gathered(group, 1.0 * group.rank()) == [0, 1, 2]
    # PyTorch crashes in splitting such a group of Gloo's.
    if group.name() == "verbena" and (ends := group.split_group([0, 2])):
        assert gathered(ends, 1.0 * group.rank()) == [0, 2]
        assert torch.__version__ < "2.13" or ends.name() == "verbena"
        ends.shutdown()
    group.shutdown()
    await_progress_threads(0)


def test_separate_groups_may_be_destroyed_in_any_order(fresh_rank, monkeypatch):
    monkeypatch.setenv("VERBENA_TORCH_SEPARATE_GROUPS", "1")
    groups = [dist.new_group() for _ in range(2)]
    assert [sum_of_ranks(group) for group in groups] == [3, 3] and progress_threads() == 3
    for group in groups[:: -1 if fresh_rank else 1]:
        dist.destroy_process_group(group)
    await_progress_threads(1)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="backends could not be split before")
def test_splits_of_the_same_ranks_are_different_groups(fresh_rank):
    made = [dist.group.WORLD.split_group(ranks) for ranks in ([0, 1], [0, 2], [0, 1], [0, 1])]
    for number, group in enumerate(made):
        if group:
            assert gathered(group, 1.0 * number) == [number] * 2
            group.shutdown()


def test_a_store_in_python_needs_only_what_gloo_uses():
    inner, rank, size = next(dist.rendezvous("env://"))

    def forward(name):
        return lambda _, *arguments: getattr(inner, name)(*arguments)

    methods = {name: forward(name) for name in ("set", "get", "add", "wait")}
    store = type("Minimal", (dist.Store,), methods)()
    dist.init_process_group(
        "verbena", store=dist.PrefixStore("minimal", store), rank=rank, world_size=size
    )
    assert sum_of_ranks() == 3
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*ShardedTensor")
def test_a_sharded_tensor_stays_on_the_cpu(fresh_rank, monkeypatch):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_two = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    tensor = sharded_tensor.ones(on_two, 4, 2)
    assert tensor.device.type == "cpu" and tensor.to(torch.float64).size() == (4, 2)
    tensor.gather(0, whole := None if fresh_rank else torch.zeros(4, 2))
    assert fresh_rank or whole.eq(1).all()


def test_start_up_names_the_absent_and_leaves_no_stale_keys(meet):
    store, rank, size = next(dist.rendezvous("env://"))
    place = {"store": dist.PrefixStore("absent", store), "rank": rank, "world_size": size}
    if rank != 1:
        with pytest.raises(dist.DistStoreError, match="absent ranks: 1|rank 0 is absent"):
            dist.init_process_group("verbena", timeout=timedelta(seconds=0.2), **place)
        dist.distributed_c10d._world.group_count = 0  # PyTorch counts the attempt
    meet()
    dist.init_process_group("verbena", **place)
    assert sum_of_ranks() == 3
    dist.destroy_process_group()

"""What PyTorch's own tools see: the profiler, the flight recorder, logs and the debug mode."""

import json
import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import verbena.torch
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json
from torch.nn.parallel import DistributedDataParallel


def call_each_collective(group=None):
    """Gives their names."""
    block, blocks = torch.ones(2), [torch.ones(2) for _ in range(3)]
    is_root = dist.get_rank() == 0
    dist.all_reduce(block, group=group)
    dist.all_reduce(block.to_sparse(), group=group)
    dist.broadcast(block, 0, group)
    dist.reduce(block, 0, group=group)
    dist.all_gather(blocks, block, group)
    dist.all_gather_single(torch.ones(6), block, group)
    dist.reduce_scatter(block, blocks, group=group)
    dist.reduce_scatter_single(block, torch.ones(6), group=group)
    dist.gather(block, blocks if is_root else None, 0, group)
    dist.scatter(block, blocks if is_root else None, 0, group)
    dist.all_to_all_single(torch.ones(3), torch.ones(3), group=group)
    dist.barrier(group)
    names = "all_reduce sparse_all_reduce broadcast reduce all_gather all_gather reduce_scatter"
    names += " reduce_scatter gather scatter all_to_all barrier"
    return [f"verbena:{name}" for name in names.split()]


def own_events(profile):
    events = [event for event in profile.events() if event.name.startswith("verbena:")]
    return sorted(events, key=lambda event: event.time_range.start)


def test_the_profiler_has_an_event_for_every_operation(fresh_rank):
    with torch.profiler.profile(record_shapes=True) as profile:
        names = call_each_collective()
        for source in ((fresh_rank - 1) % 3, None):
            sending = dist.isend(torch.ones(5), (fresh_rank + 1) % 3)
            dist.recv(torch.ones(5), source)
            sending.wait()
    names += ["verbena:send", "verbena:recv", "verbena:send", "verbena:recvAnySource"]
    events = own_events(profile)
    assert [event.name for event in events] == names
    assert events[0].input_shapes == [[2]] and events[-1].input_shapes == [[5]]


@pytest.mark.parametrize("async_op", [False, True])
def test_an_event_lasts_until_a_late_peer_has_come(fresh_rank, meet, once_blocked, async_op):
    with torch.profiler.profile(record_shapes=True) as profile:
        if fresh_rank:
            meet()
            time.sleep(0.5)
        elif not async_op:
            once_blocked(meet)
        work = dist.all_reduce(torch.ones(3, 4), async_op=async_op)
        if async_op and fresh_rank == 0:
            meet()
        while async_op and not work.is_completed():
            time.sleep(0.01)
    (event,) = own_events(profile)
    assert (event.name, event.input_shapes) == ("verbena:all_reduce", [[3, 4]])
    assert fresh_rank or event.time_range.elapsed_us() >= 500_000


def test_an_operation_may_outlast_the_profiler(fresh_rank, meet):
    tensor = torch.ones(1)
    if fresh_rank:
        meet()
    with torch.profiler.profile():
        work = dist.all_reduce(tensor, async_op=True)
    if fresh_rank == 0:
        meet()
    with torch.profiler.profile() as later:
        work.wait()
        dist.barrier()
    assert tensor.item() == 3 and [event.name for event in own_events(later)] == ["verbena:barrier"]


def entries_of(dump, description):
    return [entry for entry in dump["entries"] if entry["process_group"][1] == description]


def test_the_flight_recorder_has_an_entry_for_each_collective(fresh_rank):
    group = dist.new_group(group_desc="recorded", timeout=timedelta(seconds=77))
    with pytest.raises(RuntimeError, match="not a rank"):
        dist.broadcast(torch.ones(1), group=group, group_src=3)
    names = call_each_collective(group)
    dist.barrier(dist.new_group(backend="gloo", group_desc="of gloo"))
    for dump in (json.loads(_dump_fr_trace_json()), pickle.loads(_dump_fr_trace())):
        entries = entries_of(dump, "recorded")
        assert [entry["profiling_name"] for entry in entries] == names
        assert [entry["collective_seq_id"] for entry in entries] == list(range(1, len(names) + 1))
        assert all(entry["retired"] and entry["state"] == "completed" for entry in entries)
        gathered = entries[4]
        assert (gathered["input_sizes"], gathered["output_sizes"]) == ([[2]], [[3, 2]])
        assert (gathered["input_dtypes"], gathered["timeout_ms"]) == (["Float"], 77_000)
        assert dump["pg_config"][group.group_name]["ranks"] == "[0, 1, 2]"
        status = dump["pg_status"][str(gathered["pg_id"])]
        assert int(status["last_completed_collective"]) == len(names)
        for theirs in entries_of(dump, "of gloo"):  # PyTorch 2.8 records none by default
            assert theirs.keys() <= gathered.keys() and theirs["pg_id"] != gathered["pg_id"]
    assert "call_each_collective" in [frame["name"] for frame in gathered["frames"]]
    assert "frames" not in pickle.loads(_dump_fr_trace(includeStackTraces=False))["entries"][-1]
    assert "entries" not in pickle.loads(_dump_fr_trace(False))
    assert group._get_sequence_number_for_group() == len(names)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="the analyser came later")
def test_pytorchs_analyser_finds_the_rank_that_is_missing(fresh_rank, meet):
    from torch.distributed.flight_recorder.components import builder, config_manager

    group = dist.new_group(group_desc="analysed")
    names = call_each_collective(group)
    work = dist.all_reduce(torch.ones(7), group=group, async_op=True) if fresh_rank != 1 else None
    dump = pickle.loads(_dump_fr_trace())
    active = entries_of(pickle.loads(_dump_fr_trace(onlyActive=True)), "analysed")
    assert [entry["input_sizes"] for entry in active] == ([[[7]]] if work else [])
    meet()
    (work or dist.all_reduce(torch.ones(7), group=group, async_op=True)).wait()

    # As if the program had begun with this group: the analyser aligns ranks by record_id.
    entries = entries_of(dump, "analysed")
    dump["entries"] = [entry | {"record_id": index} for index, entry in enumerate(entries)]
    dump["pg_config"] = {group.group_name: dump["pg_config"][group.group_name]}
    dist.all_gather_object(dumps := [None] * 3, dump | {"rank": fresh_rank})
    arguments = config_manager.JobConfig().parse_args([])
    found = builder.build_db(dict(enumerate(dumps)), arguments, dump["version"]).collectives
    assert [call.collective_name for call in found] == [*names, "verbena:all_reduce"]
    assert all(call.pass_check and not call.missing_ranks for call in found[:-1])
    assert found[-1].missing_ranks == {1}


def test_ddp_logs_the_backends_name(fresh_rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    assert model._get_ddp_logging_data()["backend_name"] == "verbena"


def test_the_detailed_debug_mode():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        dist.init_process_group("verbena")
        call_each_collective()
        model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        model(torch.full((2,), 1.0 * dist.get_rank())).backward()
        assert model.module.weight.grad.tolist() == [[1, 1]]
        dist.monitored_barrier()
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(torch.ones(1 + dist.get_rank()))
        assert verbena.torch.counters()["operations"] > 12
        dist.destroy_process_group()
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)

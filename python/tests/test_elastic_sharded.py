"""Under HSDP, FSDP2 and ZeRO, state comes from the survivors or else from a checkpoint."""

import mmap
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import verbena.torch
from team import KILLED, die
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from training import (
    Loader,
    all_reduce_that_fails,
    learn,
    linear_layers,
    samples,
    undisturbed,
    weights_of,
    with_adam,
)
from verbena.torch import ShardedElastic, _reshard

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def transformer():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(6, 2, 7, dropout=0, batch_first=True)
    layers = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return torch.nn.Sequential(layers, torch.nn.Linear(6, 1)).double()


def sharded_over(replicas):
    def build():
        shape = replicas, dist.get_world_size() // replicas
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replica", "shard"))
        model = transformer()
        for module in (*model[0].layers, model):
            fully_shard(module, mesh=mesh)
        return with_adam(model)

    return build


def zero():
    model = DistributedDataParallel(transformer())
    return with_adam(model, ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam)


def sharded_member(team, build, victim, saves):
    """The victim dies in step 3. With `saves`, there is a checkpoint of step 2."""

    def member(origin):
        loader, begun = Loader(), []
        job = ShardedElastic(build, checkpoints=team.folder / "saved", extra_state=[loader])
        for step in job.steps(5):
            with job.step():
                begun.append(step)
                dist.barrier()  # so that all have begun the step in which one dies
                if origin == victim and step == 3:
                    team.may_join.set()
                    die()
                learn(*job.built, samples(loader.take(), 3, 6))
            if saves and job.next_step == 2:
                assert job.save()
        result = dist.get_rank(), begun, weights_of(job.model)
        job.close()
        return result

    return member


def test_hsdp_takes_a_lost_shard_from_its_replica(team):
    results = team.run(sharded_member(team, sharded_over(2), 1, saves=False), 4, joiners=1)
    weights, begun = undisturbed(transformer(), 5, 3, 6), [0, 1, 2, 3, 3, 4]
    survivors = [(rank, begun, weights) for rank in range(4)]
    assert results == [survivors[0], KILLED, *survivors[2:], (1, [3, 4], weights)]


@pytest.mark.parametrize("build", [sharded_over(1), zero], ids=["fsdp2", "zero"])
def test_with_no_replica_the_survivors_go_back_to_a_checkpoint(team, build):
    results = team.run(sharded_member(team, build, 0, saves=True), 3, least=2)
    weights = undisturbed(transformer(), 5, 3, 6)
    begun = [0, 1, 2, 3, 2, 3, 4]
    assert results == [KILLED, (1, begun, weights), (0, begun, weights)]


def test_lost_state_with_no_checkpoint_is_an_error(team):
    def member(origin):
        with pytest.raises(ValueError, match=r"step 3 is lost.*no checkpoint"):
            sharded_member(team, sharded_over(1), 1, saves=False)(origin)

    assert team.run(member, 2, least=1) == [None, KILLED]


def test_a_job_says_which_checkpoint_it_resumes_and_why_it_cannot(team, caplog):
    def build():
        return with_adam(linear_layers(0))

    def member(_):
        (team.folder / "file").touch()
        with pytest.raises(NotADirectoryError):
            ShardedElastic(build, checkpoints=team.folder / "file" / "saved")
        job = ShardedElastic(build, checkpoints=team.folder, extra_state=[Loader()])
        assert job.save()
        job.close()
        with pytest.raises(ValueError, match=r"is of 2 objects.*give 1"):
            ShardedElastic(build, checkpoints=team.folder)
        return [text for logger, _, text in caplog.record_tuples if logger == "verbena"]

    assert team.run(member, 1) == [[f"step 0: going on from the checkpoint {team.folder}/step-0"]]


def growing_member(team, build, leaver=None):
    """Waits for a third rank before step 2. The leaver goes after step 0, and a checkpoint."""

    def member(origin):
        loader = Loader()
        job = ShardedElastic(build, checkpoints=team.folder / "saved", extra_state=[loader])
        for step in job.steps(3):
            if step == 2:
                team.may_join.set()
                while dist.get_world_size() < 3:
                    job.admit()
            with job.step():
                learn(*job.built, samples(loader.take(), 3, 6))
            if step == 0 and leaver is not None:
                assert job.save()
                if origin == leaver:
                    return job.leave()
        weights = weights_of(job.model)
        job.close()
        return weights

    return member


@pytest.mark.parametrize("build", [sharded_over(1), zero], ids=["fsdp2", "zero"])
def test_growth_cuts_the_shards_anew_and_loses_no_step(team, build):
    results = team.run(growing_member(team, build), 2, most=3, joiners=1)
    assert results == [undisturbed(transformer(), 3, 3, 6)] * 3


class Table:
    """Extra state of 4 MiB, with a list that it gives out and refills in place."""

    def __init__(self, origin):
        self.rows, self.names = torch.full([1 << 20], float(origin)), [origin]

    def state_dict(self):
        return {"rows": self.rows, "names": self.names}

    def load_state_dict(self, state):
        self.rows.copy_(state["rows"])
        self.names.clear()
        self.names += state["names"]


def test_extra_state_goes_from_one_rank_to_the_joiner_and_is_not_pickled(team):
    def member(origin):
        table = Table(origin)
        job = ShardedElastic(lambda: with_adam(linear_layers(0)), extra_state=[table])
        before = verbena.torch.counters()["shm_bytes"]
        tracemalloc.start()
        team.may_join.set()
        job.admit()
        while dist.get_world_size() < 3:
            job.admit()
        moved = verbena.torch.counters()["shm_bytes"] - before
        job.close()
        pickled = tracemalloc.get_traced_memory()[1]
        return moved >> 20, pickled >> 20, table.rows.unique().tolist(), table.names

    giver, bystander, joiner = team.run(member, 2, most=3, joiners=1)
    assert (giver, bystander, joiner[2:]) == ((4, 0, [0], [0]), (0, 0, [1], [1]), ([0], [0]))


def test_a_mesh_of_an_earlier_shape_gives_a_rank_its_new_shards(team):
    """From 3 ranks to 2 and back, after which a survivor has another rank."""
    results = team.run(growing_member(team, sharded_over(1), leaver=0), 3, least=2, joiners=1)
    assert results == [None, *[undisturbed(transformer(), 3, 3, 6)] * 3]


def test_a_sharded_recovery_gives_the_heaps_free_gaps_back(team):
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20

    def member(_):
        job = ShardedElastic(lambda: with_adam(linear_layers(0)))
        blocks = [b"x" * (size << 10) for _ in range(1000) for size in (100, 1)]
        del blocks[::2]
        before = resident_mib()
        job.reform()
        return before - resident_mib()

    assert team.run(member, 1)[0] > 70


def test_a_sharded_step_that_is_cut_short_on_one_rank_leaves_one_schedule(team):
    def member(origin):
        loader = Loader()
        job = ShardedElastic(sharded_over(1), extra_state=[loader])
        for step in job.steps(2):
            with job.step():
                model, optimizer, schedule = job.built
                learn(model, optimizer, mock.Mock(), samples(loader.take(), 3, 6))
                if step == 0:
                    all_reduce_that_fails(team, origin == 0)
                schedule.step()
        weights = weights_of(job.model)
        job.close()
        return weights

    assert team.run(member, 2) == [undisturbed(transformer(), 2, 3, 6)] * 2


def test_a_loss_in_the_first_step_leaves_the_optimizer_as_it_was_built(team):
    def build():
        model = fully_shard(linear_layers(0), mesh=init_device_mesh("cpu", [dist.get_world_size()]))
        return model, torch.optim.Adagrad(model.parameters(), initial_accumulator_value=7)

    def member(origin):
        job = ShardedElastic(build)
        job.admit()
        if origin == 1:
            die()
        job.admit()
        return {
            n for s in job.optimizer.state.values() for n in s["sum"].to_local().unique().tolist()
        }

    assert team.run(member, 2, least=1) == [{7}, KILLED]


def test_a_joiner_does_not_start_afresh_when_the_state_dies_before_it_has_come(team):
    def member(origin):
        def build():
            if dist.get_world_size() == 2:
                dist.barrier()  # so that the joiner has heard of the step
                if origin == 0:
                    die()
            return with_adam(linear_layers(0))

        with pytest.raises(ValueError, match="step 1 is lost"):
            job = ShardedElastic(build)
            with job.step():
                team.may_join.set()
            while origin == 0:
                job.admit()

    assert team.run(member, 1, most=2, joiners=1) == [KILLED, None]


def test_a_plan_takes_each_element_once_from_offers_that_overlap():
    def box(*bounds):
        return tuple(range(*pair) for pair in bounds)

    offers = [
        {"w": box((1, 3), (1, 3))},
        {},
        {"w": box((0, 4), (0, 3))},
        {"w": box((0, 4), (2, 4))},
    ]
    taken = torch.zeros(4, 4)
    for piece in _reshard.plan({"w": box((0, 4), (0, 4))}, offers, 0):
        assert _reshard._overlap(piece.box, offers[piece.giver]["w"]) == piece.box
        _reshard.shard_of(taken).part(piece.box).add_(1)
    assert taken.eq(1).all()
    assert _reshard.plan({"w": box((0, 4), (0, 4))}, offers[:3], 0) is None

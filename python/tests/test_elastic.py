"""An elastic job goes on while ranks come and go."""

import contextlib
import os
import pickle
import sys
import tracemalloc
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import verbena.torch
from team import KILLED, die
from torch.nn.parallel import DistributedDataParallel
from training import (
    Loader,
    learn,
    linear_layers,
    samples,
    undisturbed,
    weights_of,
    with_adam,
)
from verbena.torch import Elastic, _groups, _process_group

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def test_a_loop_goes_from_3_ranks_to_2_and_back_and_uses_every_sample_once(team):
    def member(origin):
        model, optimizer, schedule = with_adam(linear_layers(origin))
        loader, used, sizes = Loader(), [], []
        job = Elastic(model, optimizer, extra_state=[loader, schedule])
        for step in job.steps(sys.maxsize):
            if step > 5 and dist.get_world_size() == 3:
                break
            with job.step():
                batch = loader.take()
                if origin == 0 and step == 3:
                    model[0].weight.register_hook(lambda _: die())
                learn(job.wrapped, optimizer, schedule, samples(batch, 4))
                used += batch
                (team.folder / f"used-{origin}").write_bytes(pickle.dumps(used))
                sizes.append(dist.get_world_size())
            if step == 5:
                team.may_join.set()
        with job.step():
            learn(job.wrapped, optimizer, schedule, samples(batch := loader.take(), 4))
        (team.folder / f"used-{origin}").write_bytes(pickle.dumps(used + batch))
        job.close()
        return job.next_step, weights_of(model), sizes

    first, *others = team.run(member, 3, least=2, joiners=1)
    steps, weights, sizes = others[0]
    assert first == KILLED and all(other[:2] == (steps, weights) for other in others)
    assert sizes[:6] == [3, 3, 3, 2, 2, 2]
    assert weights == undisturbed(linear_layers(0), steps, 4)
    used = [n for path in team.folder.glob("used-*") for n in pickle.loads(path.read_bytes())]
    assert sorted(used) == list(range(12 * steps))


def test_a_rank_leaves_and_the_rest_share_a_store_with_gloo(team):
    def member(origin):
        os.environ["VERBENA_MAX_RESTARTS"] = "0"
        model, optimizer, schedule = with_adam(linear_layers(0))
        loader, job = Loader(), Elastic(model, optimizer)
        for step in job.steps(4):
            with job.step():
                learn(job.wrapped, optimizer, schedule, samples(loader.take(), 4))
            assert not job.should_leave()
            if origin == 0 and step == 1:
                job.leave()
        if origin == 0:
            return job.next_step, dist.is_initialized()

        count = torch.ones(1)
        dist.all_reduce(count, group=dist.new_group(backend="gloo"))
        store = dist.distributed_c10d._get_default_store()
        store.append("letters", "ab"[dist.get_rank()])
        store.add("sum", origin)
        dist.barrier()
        assert sorted(store.get("letters")) == list(b"ab") and store.add("sum", 0) == 3
        assert store.compare_set("unset", "x", "y") == b"x" and not store.delete_key("unset")
        with pytest.raises(dist.DistStoreError, match=r"Timed out .*unset"):
            store.wait(["unset"], timedelta(milliseconds=10))
        job.close()
        return count.item(), weights_of(model)

    assert team.run(member, 3, least=2) == [
        (2, False),
        *[(2, undisturbed(linear_layers(0), 4, 4))] * 2,
    ]


def test_a_loop_that_admits_after_its_step_takes_in_a_joiner(team):
    def member(_):
        os.environ["VERBENA_MAX_RESTARTS"] = "0"
        parts, loader = with_adam(linear_layers(0)), Loader()
        job = Elastic(*parts[:2], extra_state=[loader, parts[2]])
        while job.next_step < 3:
            with job.step():
                learn(job.wrapped, *parts[1:], samples(loader.take(), 4))
            team.may_join.set()
            job.admit()
            while dist.get_world_size() < 3:
                job.admit()
        job.close()
        return weights_of(job.model)

    assert team.run(member, 2, most=3, joiners=1) == [undisturbed(linear_layers(0), 3, 4)] * 3


def test_state_goes_from_one_rank_to_the_joiner_and_is_not_pickled(team):
    def member(_):
        model = torch.nn.Linear(1024, 1024)  # 4 MiB
        job = Elastic(model, torch.optim.SGD(model.parameters()), wrap=lambda model: model)
        before = verbena.torch.counters()["shm_bytes"]
        tracemalloc.start()
        team.may_join.set()
        job.admit()
        while dist.get_world_size() < 3:
            job.admit()
        moved = verbena.torch.counters()["shm_bytes"] - before
        job.close()
        return moved >> 20, tracemalloc.get_traced_memory()[1] >> 20

    assert team.run(member, 2, most=3, joiners=1)[:2] == [(4, 0), (0, 0)]


def test_groups_meet_after_a_process_group_failed_to_start_on_one_rank(team):
    def member(origin):
        create, failures = _process_group.create, [RuntimeError] * (origin == 0)

        def create_or_fail(*arguments):
            if failures:
                _groups.current_job().abort("a test")
                raise failures.pop()
            return create(*arguments)

        with mock.patch.object(_process_group, "create", create_or_fail):
            job = Elastic(*with_adam(linear_layers(0))[:2])
        job.admit()
        dist.barrier(dist.new_group(backend="gloo", timeout=timedelta(seconds=30)))
        job.close()
        return failures

    assert team.run(member, 2) == [[], []]


def test_a_sparse_all_reduce_does_not_go_on_in_the_next_generation(team):
    def member(origin):
        job = Elastic(*with_adam(linear_layers(0))[:2])
        work = dist.all_reduce(torch.ones(1 << 20).to_sparse(), async_op=True)
        with contextlib.suppress(dist.DistBackendError):
            dist.all_reduce(torch.ones(1))  # which overtakes the rows
        job.reform() if origin == 0 else job.admit()
        has_ended = work.is_completed()
        if origin == 0:
            job.admit()
        job.close()
        return has_ended

    assert team.run(member, 2) == [True] * 2


class Finished(Exception):
    pass


def test_the_helper_shrinks_and_grows_and_matches_one_process(team, device_type):
    def member(origin):
        """Rank 0 dies in the last bucket of step 3. They end two steps after it is replaced."""
        gpus = range(torch.cuda.device_count() if device_type == "cuda" else 0)
        if gpus:
            torch.cuda.set_device(origin % len(gpus))
        model, optimizer, schedule = with_adam(linear_layers(origin, device_type))
        loader, sizes = Loader(), []

        def backward(ddp, step):
            if origin == 0 and step == 3:
                model[0].weight.register_hook(lambda _: die())
            ddp(samples(loader.take(), 4).to(device_type)).square().mean().backward()

        def after_step(step):
            schedule.step()
            sizes.append(dist.get_world_size())
            if sizes[-1] == 2:
                team.may_join.set()
            if step > 3 and sizes[-2:] == [3, 3]:
                raise Finished(step + 1)

        def wrap(model):
            return DistributedDataParallel(
                model, process_group=dist.new_group(), bucket_cap_mb=1e-4
            )

        options = {"after_step": after_step, "extra_state": [schedule, loader], "wrap": wrap}
        with pytest.raises(Finished) as finished:
            verbena.torch.train_elastic(model, optimizer, backward, sys.maxsize, **options)
        assert all(torch._C._cuda_hasPrimaryContext(g) == (g == origin % len(gpus)) for g in gpus)
        rank = dist.get_rank()
        dist.destroy_process_group()
        return rank, finished.value.args[0], weights_of(model)

    first, *others = team.run(member, 3, least=2, joiners=1)
    _, steps, weights = others[0]
    assert first == KILLED and others == [(rank, steps, weights) for rank in range(3)]
    assert weights == undisturbed(linear_layers(0), steps, 4)


def test_a_joiners_optimizer_state_keeps_its_memory_format(team):
    """A fused optimizer pairs the elements of a weight and of its state by their addresses."""

    def member(origin):
        model = torch.nn.Conv2d(3, 2, 2).double().to(memory_format=torch.channels_last)
        parts = with_adam(model, fused=True)
        if origin == 0:
            learn(*parts, samples([0], 3, 4, 4))
        job = Elastic(*parts[:2], first_step=1 - origin, extra_state=parts[2:])
        with job.step():
            learn(job.wrapped, *parts[1:], samples([1], 3, 4, 4))
        job.close()
        return weights_of(model)

    giver, taker = team.run(member, 2)
    assert taker == giver


def test_a_tensor_in_extra_state_arrives_as_a_pickle_would_bring_it(team):
    class Bag:
        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            vars(self).update(state)

    def member(origin):
        bag = Bag()
        if origin == 0:
            bag.learned = bag.alias = torch.ones(2, requires_grad=True)
            bag.meta = torch.empty(3, device="meta")
            bag.others = [
                torch.tensor([1j]).conj(),
                torch.tensor(True),
                torch.empty(0, 2),
                torch.arange(2).expand(2, 2),
                torch.arange(6).view(2, 3).T[::2],
            ]
        Elastic(*with_adam(linear_layers(0))[:2], extra_state=[bag]).close()
        values = [tensor.resolve_conj().tolist() for tensor in bag.others]
        return bag.learned.requires_grad, bag.alias is bag.learned, bag.meta.is_meta, values

    values = [[-1j], True, [], [[0, 1], [0, 1]], [[0, 3], [2, 5]]]
    assert team.run(member, 2) == [(True, True, True, values)] * 2

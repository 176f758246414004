"""A step of an elastic job commits on all ranks or on none."""

import contextlib
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import verbena.torch
from team import KILLED, SECONDS, die
from training import (
    Hiccup,
    Loader,
    WithoutHooks,
    all_reduce_that_fails,
    learn,
    linear_layers,
    samples,
    undisturbed,
    weights_of,
    with_adam,
)
from verbena.torch import Elastic

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def test_a_step_that_is_run_again_starts_from_the_same_state(team):
    def member(origin):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).double()
        loader, seen = Loader(), []

        def backward(ddp, step):
            with verbena.torch.step(step):
                position, draws = loader.position // 12, (torch.rand(1).item(), random.random())
                seen.append((position, model[1].running_mean.tolist(), draws))
                loss = ddp(samples(loader.take(), 4)).square().mean()
                if origin == 1 and step == 5:
                    die()
                loss.backward()

        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        verbena.torch.train_elastic(model, optimizer, backward, 10, extra_state=[loader])
        dist.destroy_process_group()
        return seen, model[1].num_batches_tracked.item()

    (seen, updates), second = team.run(member, 2, least=1)
    assert second == KILLED and updates == 10
    assert [position for position, _, _ in seen] == [0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9]
    assert seen[5] == seen[6]


def test_a_step_that_is_rolled_back_restores_the_learning_rate(team):
    def member(_):
        model, optimizer, _ = with_adam(linear_layers(0))
        job = Elastic(model, optimizer)
        with pytest.raises(Hiccup), job.step():
            optimizer.param_groups[0]["lr"] /= 2
            raise Hiccup
        job.close()
        return optimizer.param_groups[0]["lr"]

    assert team.run(member, 1) == [0.01]


@pytest.mark.parametrize("missed_by, runs", [({1}, 1), ({0, 1}, 2)])
def test_a_vote_that_a_failure_ends_commits_on_all_or_none(team, missed_by, runs):
    def member(origin):
        model, optimizer, schedule = with_adam(linear_layers(0))
        loader, barrier, begun = Loader(), dist.barrier, []
        job = Elastic(model, optimizer, extra_state=[loader, schedule])

        def barrier_that_seems_to_fail():
            dist.barrier = barrier
            if origin in missed_by:
                barrier()
                assert team.may_join.wait(SECONDS) if runs == 1 else True
                dist.group.WORLD.abort()
            barrier()
            team.may_join.set()

        for step in job.steps(4):
            with job.step():
                begun.append(step)
                if begun == [0, 1, 2]:
                    dist.barrier = barrier_that_seems_to_fail
                learn(job.wrapped, optimizer, schedule, samples(loader.take(), 4))
                dist.all_reduce(torch.ones(1))
        job.close()
        return begun.count(2), weights_of(model)

    assert team.run(member, 2) == [(runs, undisturbed(linear_layers(0), 4, 4))] * 2


@pytest.mark.parametrize("where", ["before the vote", "in the vote", "in the update"])
def test_a_rank_that_goes_on_after_its_own_exception_does_not_fall_behind(team, where):
    def member(origin):
        model, optimizer, schedule = with_adam(linear_layers(0))
        loader, barrier, due = Loader(), dist.barrier, [where] if origin == 0 else []
        job = Elastic(model, optimizer, extra_state=[loader, schedule])

        def hiccup(here):
            if here in due and step == 1:
                raise Hiccup(due.pop())

        for step in job.steps(3):  # noqa: B007
            with contextlib.suppress(Hiccup), job.step():
                optimizer.zero_grad()
                job.wrapped(samples(loader.take(), 4)).square().mean().backward()
                hiccup("before the vote")
                with (
                    mock.patch.object(dist, "barrier", lambda: barrier() or hiccup("in the vote")),
                    optimizer.register_step_pre_hook(lambda *_: hiccup("in the update")),
                ):
                    optimizer.step()
                schedule.step()
        job.close()
        return weights_of(model)

    assert team.run(member, 2) == [undisturbed(linear_layers(0), 3, 4)] * 2


def test_the_helper_keeps_the_habits_of_its_first_release(team):
    """An optimizer with no hooks; and statistics, then a collective, before the scheduler."""

    def member(origin):
        os.environ["VERBENA_STEP_STATS"] = str(team.folder / "stats")
        model, inner, schedule = with_adam(linear_layers(0))
        optimizer, loader = WithoutHooks(inner), Loader()

        def backward(ddp, step):
            with verbena.torch.step(step):
                ddp(samples(loader.take(), 4)).square().mean().backward()

        def after_step(step):
            assert verbena.torch.step_stats()
            if step == 1:
                all_reduce_that_fails(team, origin == 0)
            schedule.step()

        options = {"after_step": after_step, "extra_state": [schedule, loader]}
        verbena.torch.train_elastic(model, optimizer, backward, 4, **options)
        dist.destroy_process_group()
        return weights_of(model)

    assert team.run(member, 2) == [undisturbed(linear_layers(0), 4, 4)] * 2


def test_two_optimizers_step_in_one_update_or_not_at_all(team):
    """The job's own optimizer ends its step well, and then rank 0 fails to step the other."""

    def member(origin):
        model, loader, hiccups = linear_layers(0), Loader(), [Hiccup] * (origin == 0)
        first, second = (torch.optim.SGD(part.parameters(), 0.1) for part in (model[0], model[1:]))
        job = Elastic(model, first, extra_state=[loader])
        for step in job.steps(3):
            with contextlib.suppress(Hiccup), job.step():
                model.zero_grad()
                job.wrapped(samples(loader.take(), 4)).square().mean().backward()
                with job.update():
                    first.step()
                    if step == 1 and hiccups:
                        raise hiccups.pop()
                    second.step()
        job.close()
        return weights_of(model)

    model, loader = linear_layers(0), Loader()
    for _ in range(3):
        learn(
            model, torch.optim.SGD(model.parameters(), 0.1), mock.Mock(), samples(loader.take(), 4)
        )
    assert team.run(member, 2) == [pytest.approx(weights_of(model))] * 2


def test_a_block_that_catches_its_votes_error_spends_no_second_restart(team):
    def member(_):
        model, optimizer, _ = with_adam(linear_layers(0))
        job, begun = Elastic(model, optimizer), []
        for step in job.steps(1):
            with job.step(), contextlib.suppress(RuntimeError):
                begun.append(step)
                if begun == [0]:
                    dist.group.WORLD.abort()
                optimizer.step()
        job.close()
        return begun

    assert team.run(member, 1) == [[0, 0]]

"""A program's mistakes with an elastic job get an error or a warning that names them."""

import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import verbena.torch
from torch.distributed import destroy_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from training import WithoutHooks, learn, linear_layers, samples, with_adam
from verbena.torch import Elastic, ShardedElastic

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def test_misuse_is_refused(team):
    def member(_):
        model, optimizer, _ = with_adam(linear_layers(0))
        job = Elastic(model, optimizer)
        with pytest.raises(RuntimeError, match="must enter step"):
            list(job.steps(2))
        with pytest.raises(RuntimeError, match="inside a step"), job.step():
            job.admit()
        with pytest.raises(ValueError, match="no closure"), job.step():
            optimizer.step(lambda: 0.0)
        with pytest.raises(RuntimeError, match="only inside a step"), job.update():
            pass
        job.optimizer = WithoutHooks(optimizer)
        with pytest.raises(TypeError, match="no step hooks"), job.step():
            pass
        job.close()
        with pytest.raises(RuntimeError, match="no longer in the job"):
            job.admit()
        with pytest.raises(ValueError, match="needs ShardedElastic"):
            verbena.torch.train_elastic(model, optimizer, print, 1, wrap=fully_shard)
        dist.destroy_process_group()
        return job.next_step

    assert team.run(member, 1) == [0]


def test_a_wrong_argument_is_named_before_the_job_starts(team):
    def member(_):
        model, optimizer, schedule = with_adam(linear_layers(0))
        plain_loader = torch.utils.data.DataLoader([1])
        for complaint, arguments, extra_state in [
            ("model comes first.*not Adam", (optimizer, model), []),
            (r"optimizer \(list\).*others in extra_state", (model, [optimizer]), []),
            ("must be a list.*not ExponentialLR", (model, optimizer), schedule),
            ("must be a list.*not dict", (model, optimizer), {"schedule": schedule}),
            ("must be a list.*not list_iterator", (model, optimizer), iter([schedule])),
            (r"extra_state\[1\] \(DataLoader\)", (model, optimizer), [schedule, plain_loader]),
        ]:
            with pytest.raises(TypeError, match=complaint):
                Elastic(*arguments, extra_state=extra_state)
        with pytest.raises(TypeError, match=r"takes a function.*not Sequential"):
            ShardedElastic(model)
        with pytest.raises(TypeError, match="must be a list"):
            ShardedElastic(lambda: (model, optimizer), extra_state=schedule)
        return dist.is_initialized()

    assert team.run(member, 1) == [False]


@pytest.mark.parametrize(
    "choose, complaint",
    [
        (lambda parts: parts[0], r"must return \(model, optimizer"),
        (lambda parts: (*parts, 7), r"build\(\)\[3\] \(int\) has no state_dict"),
    ],
    ids=["only the model", "no state"],
)
def test_a_wrong_result_of_build_is_named(team, choose, complaint):
    def member(_):
        with pytest.raises(TypeError, match=complaint):
            ShardedElastic(lambda: choose(with_adam(linear_layers(0))))

    assert team.run(member, 1) == [None]


def test_an_optimizer_from_before_the_sharding_is_refused(team):
    def build():
        model, optimizer, _ = with_adam(linear_layers(0))
        return fully_shard(model, mesh=init_device_mesh("cpu", [1])), optimizer

    def member(_):
        with pytest.raises(ValueError, match=r"make the optimizer in build\(\), after"):
            ShardedElastic(build)

    assert team.run(member, 1) == [None]


def test_a_build_that_fails_logs_the_size_of_the_job(team):
    def member(_):
        with mock.patch("verbena.torch._sharded._log") as log, pytest.raises(ZeroDivisionError):
            ShardedElastic(lambda: 1 / 0)
        return log.warning.call_args.args[1:]

    assert team.run(member, 1) == [(1,)]


def test_shards_outside_the_model_and_the_optimizer_are_refused_after_the_first_step(team):
    def build():
        model = fully_shard(linear_layers(0), mesh=init_device_mesh("cpu", [1]))
        return model, *(torch.optim.Adam(part.parameters()) for part in (model[0], model[1:]))

    def member(_):
        job = ShardedElastic(build)
        model, first, second = job.built
        with pytest.raises(ValueError, match=r"this Adam holds a DTensor"), job.step():
            model(samples([0], 4)).sum().backward()
            with job.update():
                first.step()
                second.step()
        job.close()

    assert team.run(member, 1) == [None]


@pytest.mark.parametrize(
    "place, complaint",
    [
        ("object", "this ExponentialLR holds a DTensor"),
        ("list", r"optimizer\.0\.weight holds a DTensor"),
        ("lambda", "this ExponentialLR cannot be pickled"),
    ],
)
def test_other_state_that_no_joiner_could_use_is_refused_after_the_first_step(
    team, place, complaint
):
    def build():
        return with_adam(fully_shard(linear_layers(0), mesh=init_device_mesh("cpu", [1])))

    def member(_):
        job = ShardedElastic(build)
        model, optimizer, schedule = job.built
        with pytest.raises(ValueError, match=complaint), job.step():
            learn(*job.built, samples([0], 4))
            weight = model[0].weight
            if place == "list":
                optimizer.state[weight]["history"] = [weight.grad]
            else:
                schedule.more = SimpleNamespace(
                    item=weight.grad if place == "object" else lambda: 0
                )
        job.close()

    assert team.run(member, 1) == [None]


def test_a_program_may_still_destroy_the_process_group_after_the_job_has(team):
    def member(_):
        Elastic(*with_adam(linear_layers(0))[:2]).close()
        destroy_process_group()
        dist.init_process_group("verbena", store=dist.HashStore(), rank=0, world_size=1)
        destroy_process_group()
        return dist.is_initialized()

    assert team.run(member, 1) == [False]


def test_a_step_that_bypasses_ddp_or_forgets_backward_gets_a_warning(team):
    def member(_):
        parts, inputs = with_adam(linear_layers(0)), samples([0], 4)
        job = Elastic(*parts[:2])
        with pytest.warns(match="drift apart"), job.step():
            learn(*parts, inputs)
        with warnings.catch_warnings(record=True) as caught, job.step():
            warnings.simplefilter("always")
            learn(job.wrapped, *parts[1:], inputs)
        job.close()
        with pytest.warns(match="must call loss.backward"):
            verbena.torch.train_elastic(*parts[:2], lambda ddp, _: ddp(inputs).sum(), 1)
        dist.destroy_process_group()
        return [str(warning.message) for warning in caught]

    assert team.run(member, 1) == [[]]


def test_a_compiled_ddp_does_not_count_as_bypassed(team):
    def member(_):
        torch._dynamo.config.optimize_ddp = "python_reducer"
        parts = with_adam(linear_layers(0))
        job = Elastic(*parts[:2])
        with warnings.catch_warnings(), job.step():
            warnings.filterwarnings("error", "verbena")
            learn(torch.compile(job.wrapped, backend="eager"), *parts[1:], samples([0], 4))
        job.close()
        return job.next_step

    assert team.run(member, 1) == [1]

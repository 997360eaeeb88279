"""`gs.init` under each launcher, and with a group that something else made."""

import contextlib
import os
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gradsync as gs
from gradsync._transport.launchers import find_place, find_store, first_host
from gradsync._transport.world import choose_backend
from tests.guard.common import assert_all_raise, caught, loss, make_batch, make_params
from tests.jobs import results_of, torchrun_variables
from tests.reference import assert_exact, plain_grad, refused

CPU = torch.device("cpu")


def one_step():
    world = gs.init(device="cpu")
    assert gs.init() is world
    return world, gs.grad(loss)(gs.broadcast(make_params()), gs.shard(make_batch(0)))


def assert_two_ranks_took_one_step(results, local_ranks=(0, 1)):
    worlds, grads = zip(*results, strict=True)
    assert worlds == tuple(gs.World(rank, 2, local_ranks[rank], CPU, rank == 0) for rank in range(2))
    assert_exact(grads, [plain_grad(lambda params: loss(params, make_batch(0)), make_params())] * 2)


def variables(**values):
    return mock.patch.dict(os.environ, {name: str(value) for name, value in values.items()})


def test_plain_python_is_a_world_of_one():
    assert gs.init(device="cpu") == gs.World(0, 1, 0, CPU, True)
    assert not dist.is_initialized()


def test_a_batch_script_without_srun_is_a_world_of_one():
    with variables(SLURM_PROCID=0, SLURM_NTASKS=8, SLURM_LOCALID=0):
        assert gs.init().size == 1
        assert gs.all_sum(1) == 1


@pytest.mark.parametrize("timeout", [0, -1, float("inf"), float("nan"), "10", None, timedelta(0)])
def test_a_bad_timeout(timeout):
    with refused("timeout is", "seconds"):
        gs.init(timeout=timeout)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"RANK": 2, "WORLD_SIZE": 2}, ["RANK is 2", "WORLD_SIZE is 2"]),
        ({"RANK": "", "WORLD_SIZE": 2}, ["RANK is ''", "whole number"]),
        ({"RANK": 1, "WORLD_SIZE": 2}, ["MASTER_ADDR is not set"]),
        ({"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 4}, ["mpirun", "MASTER_ADDR is not set"]),
    ],
)
def test_bad_variables(values, words):
    with variables(**values), refused(*words):
        gs.init()


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with variables(**torchrun_variables(0, 2, port)), refused(f"127.0.0.1:{port}", "MASTER_PORT"):
            gs.init()


@pytest.mark.parametrize(
    "call",
    [
        lambda: gs.grad(torch.sum)(torch.ones(1)),
        lambda: gs.evaluate(torch.sum)(torch.ones(1)),
        lambda: gs.broadcast(1),
        lambda: gs.all_mean(1.0),
        lambda: gs.check_replicas(1),
        lambda: gs.sync_grads(torch.nn.Linear(1, 1)),
        lambda: gs.shard(torch.ones(2)),
        lambda: list(gs.lockstep([1])),
    ],
)
def test_a_syncing_call_under_a_launcher_before_init(call):
    with variables(RANK=1, WORLD_SIZE=2):
        with refused("rank 1 of 2 under torchrun", "gs.init()"):
            call()
        assert gs.grad(torch.sum, sync=False)(torch.ones(1)) == 1


def srun(rank, size, port):
    step = {"SLURM_STEP_NUM_TASKS": size, "SLURM_STEP_NUM_NODES": 1, "SLURM_STEP_ID": 0, "SLURM_JOB_ID": port}
    return step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}


def open_mpi(rank, size, port):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank, "LOCAL_SIZE": size}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()} | {"PMIX_NAMESPACE": port}


def mpich(rank, size, port):
    values = {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": size}
    return values | {"MASTER_PORT": port}


def torchrun_under_srun(rank, size, port):
    return srun(0, 1, port) | torchrun_variables(rank, size, port) | {"LOCAL_RANK": rank}


@pytest.mark.parametrize("launcher", [srun, open_mpi, mpich, torchrun_under_srun])
def test_a_launchers_variables_start_a_job(jobs, launcher):
    assert_two_ranks_took_one_step(results_of(jobs(2, lambda rank: one_step(), variables=launcher)))


def test_srun_on_several_hosts_meets_at_the_first_on_a_port_of_the_steps_own():
    def store(**values):
        env = {name: str(value) for name, value in (srun(5, 8, 1234) | values).items()}
        env |= {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "gpu[03-04]", "SLURM_LOCALID": "1"}
        assert find_place(env)[1:] == (5, 8, 1)
        return find_store(find_place(env), env)

    assert store() == store(PMI_RANK=5, PMI_SIZE=8)
    assert store()[0] == "gpu03"
    assert len({store()[1], store(SLURM_STEP_ID=1)[1], store(SLURM_JOB_ID=1235)[1]}) == 3
    assert store(MASTER_ADDR="head", MASTER_PORT=7) == ("head", 7)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[03-05,09],cpu1", "gpu03"), ("n1,n[2,4]", "n1"), ("r[1-2]-n[07,09].ib", "r1-n07.ib")],
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def listeners(port):
    """The addresses that listen on `port`, in the kernel's notation."""
    tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_store_of_a_local_job_stays_on_loopback(jobs, host):
    def job(rank):
        os.environ["MASTER_ADDR"] = host
        gs.init()
        return listeners(int(os.environ["MASTER_PORT"])), gs.all_sum(1)

    assert results_of(jobs(2, job)) == [(["0100007F"], 2)] * 2


def test_a_group_made_here_is_destroyed_at_exit_and_an_adopted_one_is_not(jobs, tmp_path):
    def job(rank, adopt):
        if adopt:
            dist.init_process_group(
                "gloo", init_method=(tmp_path / "store").as_uri(), rank=rank, world_size=2
            )
        result = one_step()
        destroy = dist.destroy_process_group
        dist.destroy_process_group = lambda: (destroy(), (tmp_path / f"{adopt} {rank}.destroyed").touch())
        return result

    assert_two_ranks_took_one_step(results_of(jobs(2, lambda rank: job(rank, False))))
    assert_two_ranks_took_one_step(results_of(jobs(2, lambda rank: job(rank, True), variables=lambda *_: {})))
    assert sorted(path.stem for path in tmp_path.glob("*.destroyed")) == ["False 0", "False 1"]


def test_a_job_can_start_again_after_destroying_its_group(jobs):
    """First through gs.init, where rank 1 is early, and then through torch on the same port."""

    def job(rank):
        one_step()
        time.sleep(1 - rank)
        dist.destroy_process_group()
        assert isinstance(caught(gs.all_sum, 1), gs.UsageError)
        one_step()
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        return one_step()

    assert_two_ranks_took_one_step(results_of(jobs(2, job)))


def on_loopback(rank, size, port):
    return torchrun_variables(rank, size, port) | {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}


def test_a_group_that_accelerate_made(jobs):
    def job(rank):
        import accelerate

        accelerator = accelerate.Accelerator(cpu=True)
        group, result = dist.group.WORLD, one_step()
        assert group is dist.group.WORLD is not None
        assert accelerator.reduce(torch.tensor(1.0), "sum") == 2
        accelerator.end_training()
        return result

    assert_two_ranks_took_one_step(results_of(jobs(2, job, variables=on_loopback, deadline=120)))


def test_a_group_that_lightning_made(jobs):
    """With the variables that Lightning gives its own processes, on two hosts: RANK is not among them."""

    def hosts(rank, size, port):
        return {"NODE_RANK": rank, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}

    def job(rank):
        from lightning.fabric import Fabric

        fabric = Fabric(accelerator="cpu", strategy="ddp", devices=1, num_nodes=2)
        fabric.launch()
        group, result = dist.group.WORLD, one_step()
        assert group is dist.group.WORLD is not None
        assert fabric.all_reduce(torch.tensor(1.0), reduce_op="sum") == 2
        return result

    assert_two_ranks_took_one_step(results_of(jobs(2, job, variables=hosts, deadline=120)), (0, 0))


@pytest.mark.parametrize(
    ("gpus", "env", "options", "index"),
    [
        (4, {"LOCAL_WORLD_SIZE": 4}, {}, 3),
        (4, {"LOCAL_WORLD_SIZE": 4}, {"device": "cuda:1"}, 1),
        (2, {"LOCAL_WORLD_SIZE": 4}, {"device": "cuda", "backend": "gloo"}, 1),
        (1, {"SLURM_STEP_GPUS": 3}, {}, 0),
        (2, {"LOCAL_WORLD_SIZE": 4}, {}, None),
        (1, {"LOCAL_WORLD_SIZE": 4}, {}, None),
    ],
)
def test_local_rank_3_chooses_its_gpu(gpus, env, options, index):
    set_device = mock.Mock()
    cuda = mock.patch.multiple(
        torch.cuda, is_available=lambda: True, device_count=lambda: gpus, set_device=set_device
    )
    with cuda, variables(RANK=0, WORLD_SIZE=1, LOCAL_RANK=3, **env):
        if index is None:
            with refused("Local rank 3 needs cuda:3", f"{gpus} GPUs"):
                gs.init(**options)
        else:
            assert gs.init(**options).device == torch.device("cuda", index)
            set_device.assert_called_once_with(torch.device("cuda", index))


def test_a_world_of_one_keeps_its_gpu_after_distribute():
    gs.distribute(torch.ones(2))
    with mock.patch.multiple(
        torch.cuda, is_available=lambda: True, device_count=lambda: 1, set_device=mock.Mock()
    ):
        assert gs.init().device == torch.device("cuda", 0)


def test_an_xpu_gets_its_index_and_its_back_end():
    set_device = mock.Mock()
    xpu = mock.patch.multiple(torch.xpu, device_count=lambda: 4, set_device=set_device)
    with xpu, variables(RANK=0, WORLD_SIZE=1, LOCAL_RANK=3):
        assert gs.init(device="xpu").device == torch.device("xpu", 3)
    set_device.assert_called_once_with(torch.device("xpu", 3))
    with mock.patch.object(dist, "is_xccl_available", return_value=True):
        assert choose_backend(None, torch.device("xpu", 3)) == "cpu:gloo,xpu:xccl"


@contextlib.contextmanager
def one_visible_gpu(uuid, has_nccl=True):
    """The group that `gs.init` asks for is recorded, and made with gloo instead."""
    properties, really, asked = mock.Mock(uuid=uuid), dist.init_process_group, []

    def make(backend, device_id, **options):
        asked.append((backend, device_id, os.environ.get("TORCH_GLOO_LAZY_INIT")))
        with mock.patch.object(torch.cuda, "is_available", return_value=False):
            really("gloo", **options)

    gpu = {
        "device_count": lambda: 1,
        "set_device": mock.Mock(),
        "get_device_properties": lambda _: properties,
    }
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, **gpu),
        mock.patch.multiple(dist, init_process_group=make, is_nccl_available=lambda: has_nccl),
    ):
        yield asked


def srun_with_gpus(rank, size, port):
    return torchrun_under_srun(rank, size, port) | {"LOCAL_WORLD_SIZE": size, "SLURM_STEP_GPUS": 0}


@pytest.mark.parametrize("launcher", [open_mpi, srun_with_gpus])
def test_two_ranks_on_one_gpu_are_named_to_all(jobs, launcher):
    def job(rank):
        with one_visible_gpu("shared" if rank else "own"):
            return caught(gs.init)

    errors = results_of(jobs(3, job, variables=launcher))
    assert_all_raise(errors, gs.UsageError, "Ranks 1-2 have the same GPU", 'backend="gloo"')


def test_ranks_that_each_see_their_own_gpu_start_and_gloo_connects_on_demand(jobs):
    def job(rank):
        with one_visible_gpu(f"gpu {rank}") as asked:
            gs.init()
        return asked, gs.all_gather(torch.tensor([rank])).tolist()

    asked = [("cpu:gloo,cuda:nccl", torch.device("cuda", 0), "1")]
    assert results_of(jobs(3, job, variables=open_mpi)) == [(asked, [0, 1, 2])] * 3


def test_a_build_with_no_nccl():
    gpu = one_visible_gpu("", has_nccl=False)
    with gpu, variables(RANK=0, WORLD_SIZE=2), refused("no NCCL", 'backend="gloo", device="cuda"'):
        gs.init()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_build_with_no_libuv(rank):
    error = dist.DistStoreError("use_libuv was requested but PyTorch was built without libuv support")
    with (
        mock.patch("gradsync._transport.store.TCPStore", side_effect=error),
        variables(**torchrun_variables(rank, 2, 0)),
        refused("no libuv", "USE_LIBUV=0"),
    ):
        gs.init()


def test_a_job_starts_with_libuv_turned_off(jobs):
    def without_libuv(*place):
        return torchrun_variables(*place) | {"USE_LIBUV": 0}

    assert_two_ranks_took_one_step(results_of(jobs(2, lambda rank: one_step(), variables=without_libuv)))

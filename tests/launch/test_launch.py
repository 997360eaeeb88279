import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from jupyter_client.manager import start_new_kernel

import gradsync as gs
from tests.jobs import ROOT


def traces(pid):
    """What a launch could leave behind in the process `pid`."""
    process = psutil.Process(pid)
    ports = {socket.laddr for socket in process.net_connections() if socket.status == psutil.CONN_LISTEN}
    return ports, {child.pid for child in process.children(recursive=True)}


def assert_all_end(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(filter(alive, pids))


@pytest.fixture(autouse=True)
def _nothing_is_left_behind(tmp_path, monkeypatch):
    def everything():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
        return traces(os.getpid()), handlers, {k: v for k, v in os.environ.items() if "PYTEST" not in k}

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = everything()
    yield
    assert everything() == before
    assert not list(tmp_path.glob("gradsync-*"))


def test_ranks_meet_on_loopback_share_the_cores_and_return_large_results(monkeypatch, capsys):
    def report(start):
        world = gs.init()
        total = torch.tensor(start + world.rank)
        dist.all_reduce(total)
        processes = (psutil.Process(), psutil.Process().parent())
        listening = [
            {s.laddr for s in p.net_connections() if s.status == psutil.CONN_LISTEN} for p in processes
        ]
        print("rank", world.rank, "says é")
        print("no newline", end="", file=sys.stderr)
        views = torch.full((2**25,), float(world.rank), device=world.device).split(2**18)
        return world, total, listening, os.environ["OMP_NUM_THREADS"], views

    with monkeypatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS", raising=False)
        patch.setattr(torch, "get_num_threads", lambda: 7)
        results = gs.launch(report, 10.0, nprocs=3)
    gpus, (ports_of_others, _) = torch.cuda.device_count(), traces(os.getpid())
    for rank, (world, total, (own, launchers), threads, views) in enumerate(results):
        assert (world.rank, world.size, total, threads) == (rank, 3, 33, "2")
        assert world.device == torch.device(f"cuda:{rank % gpus}" if gpus else "cpu")
        assert {address.ip for address in own} == {"127.0.0.1"}
        assert {address.ip for address in launchers - ports_of_others} == {"127.0.0.1"}
        assert len({view.untyped_storage().data_ptr() for view in views}) == 1
        assert torch.equal(torch.cat(views), torch.full((2**25,), float(rank)))
    printed = capsys.readouterr()
    assert sorted(printed.out.splitlines()) == [f"rank {rank} says é" for rank in range(3)]
    assert printed.err == "no newline" * 3


@pytest.mark.parametrize("through", ["torch", "gradsync"])
def test_the_cause_is_raised_even_if_a_peer_fails_first(through):
    class Diverged(Exception):
        pass

    def train():
        if gs.init().rank == 0:
            (dist.all_reduce if through == "torch" else gs.all_sum)(torch.ones(1))
        dist.destroy_process_group()
        time.sleep(0.5)
        raise Diverged("the loss is NaN")

    with pytest.raises(Diverged, match="the loss is NaN") as caught:
        gs.launch(train)
    assert "on rank 1" in str(caught.value.__cause__)
    assert 'raise Diverged("the loss is NaN")' in str(caught.value.__cause__)


def test_a_crash_is_named_and_ends_the_other_ranks_and_their_children(capsys):
    def crash():
        print(subprocess.Popen(["sleep", "100"]).pid)
        dist.barrier()
        if gs.init().rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(100)

    with pytest.raises(gs.RankLostError, match=r"Rank 1 was ended by signal 9.*memory"):
        gs.launch(crash)
    first, second = map(int, capsys.readouterr().out.split())
    assert_all_end([first, second])


def test_an_exception_that_cannot_travel_keeps_its_text():
    def fail():
        with pytest.raises(gs.UsageError, match="in a rank that"):
            gs.launch(print)
        raise ValueError("bad lock", threading.Lock())

    with pytest.raises(gs.GradSyncError, match=r"Rank 0 raised ValueError.*bad lock"):
        gs.launch(fail, nprocs=1)


def test_a_result_that_cannot_travel():
    with pytest.raises(gs.UsageError, match=r"Rank 0 cannot send back.*lock"):
        gs.launch(lambda: threading.Lock(), nprocs=1)


def test_bad_input():
    with pytest.raises(gs.UsageError, match="got a NoneType"):
        gs.launch(None)
    with pytest.raises(gs.UsageError, match="nprocs is 0"):
        gs.launch(print, nprocs=0)
    with pytest.raises(gs.UsageError, match=r"cannot send fn.*lock.*inside fn"):
        gs.launch(print, threading.Lock())


SCRIPT = """
import os
import gradsync as gs
from neighbour import wait

gs.launch(lambda: (print(os.getpid()), wait()))
"""


def test_a_script_needs_no_guard_and_its_ranks_die_with_it(tmp_path):
    (tmp_path / "neighbour.py").write_text("import time\n\ndef wait():\n    time.sleep(100)\n")
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as script:
        try:
            pids = [int(script.stdout.readline()) for _ in range(2)]
        finally:
            script.kill()
    assert_all_end(pids)


class Notebook:
    def __init__(self):
        self.manager, self.client = start_new_kernel(startup_timeout=120, cwd=ROOT)

    def run(self, code, on_output=lambda text: None):
        """Run a cell, calling `on_output` with all its output so far; return that, and its traceback."""
        request, text, trace = self.client.execute(code), "", ""
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            content = message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["msg_type"] == "stream":
                text += content["text"]
                on_output(text)
            trace += "\n".join(content.get("traceback", ()))
            if content.get("execution_state") == "idle":
                return text, trace


@pytest.fixture
def notebook():
    notebook = Notebook()
    yield notebook
    notebook.client.stop_channels()
    notebook.manager.shutdown_kernel(now=True)


FIRST_CELL = """
import os, sys, time, torch, gradsync as gs
from tqdm.auto import tqdm

FACTOR = 2
class Model(torch.nn.Linear):
    def factor(self):
        return FACTOR

model = Model(2, 1)
model(torch.ones(2)).backward()

def train(model, go):
    for _ in tqdm(range(2), disable=not gs.init().is_main, mininterval=0):
        while not os.path.exists(go):
            time.sleep(0.01)
    return model, model.factor() * gs.init().rank
"""


def test_in_a_real_kernel(notebook, tmp_path):
    assert notebook.run(FIRST_CELL)[1] == ""
    kernel = notebook.manager.provisioner.pid
    before, go = traces(kernel), tmp_path / "go"

    # The ranks go on only after their progress bar has appeared in the cell.
    cell = f"results = gs.launch(train, model, {str(go)!r}); print([number for _, number in results])"
    text, trace = notebook.run(cell, lambda text: "0/2" in text and go.touch())
    assert trace == ""
    assert "2/2" in text
    assert "[0, 2]" in text
    cell = "FACTOR = 5; print(type(results[1][0]) is Model, model.factor())"
    assert notebook.run(cell) == ("True 5\n", "")

    cell = (
        "def train(model):\n    1 / (model.factor() * gs.init().rank - 5)  # redefined\n    time.sleep(100)"
    )
    notebook.run(cell)
    _, trace = notebook.run("gs.launch(train, model)")
    assert "ZeroDivisionError" in trace
    assert "on rank 1" in trace
    assert "- 5)  # redefined" in trace
    assert traces(kernel) == before

    cell = "gs.launch(lambda: (print('waiting'), time.sleep(100)))"
    _, trace = notebook.run(
        cell, lambda text: text.count("waiting") == 2 and notebook.manager.interrupt_kernel()
    )
    assert "KeyboardInterrupt" in trace
    assert traces(kernel) == before


COMPILED_CELL = """
import torch, gradsync as gs
from tests.reference import without_inductor

SCALE = 2.0

def work():
    global SCALE
    step = gs.grad(lambda w: SCALE * torch.sin(w), compile=True)
    with without_inductor() as graphs:
        first, SCALE = step(torch.zeros(())), 5.0
        assert graphs
        return first.item(), step(torch.zeros(())).item()

print(gs.launch(work, nprocs=1), SCALE)
"""


def test_a_cell_compiles_and_its_globals_are_not_frozen(notebook):
    text, trace = notebook.run(COMPILED_CELL)
    assert (text.splitlines()[-1:], trace) == (["[(2.0, 5.0)] 2.0"], "")

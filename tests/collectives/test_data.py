"""`gs.shard` and `gs.lockstep`."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, ChainDataset, DataLoader, DistributedSampler, Subset, TensorDataset

import gradsync as gs
from tests.guard.common import descend, loss, make_batch, make_params, row_losses
from tests.reference import assert_exact, assert_same_bits, plain_grad, refused


@pytest.mark.parametrize("rows", [0, 2, 6, 7])
def test_shard_cuts_as_tensor_split_does(ranks, rows):
    batch = {"x": torch.randn(rows, 2), "ids": np.arange(rows), "scale": torch.tensor(2.0), "task": "boxes"}
    batch |= {"names": [f"row {index}" for index in range(rows)]} if rows else {}
    parts = zip(ranks(3, lambda world: gs.shard(batch)), torch.arange(rows).tensor_split(3), strict=True)
    for part, mine in parts:
        assert torch.equal(part["x"], batch["x"][mine])
        assert part["ids"].tolist() == mine.tolist()
        assert part.get("names", []) == [f"row {index}" for index in mine.tolist()]
        assert (part["scale"], part["task"]) == (2, "boxes")


def test_shard_refuses_leaves_of_different_lengths():
    with refused("'x' has 3", "'y' has 4", "world.rank"):
        gs.shard({"x": torch.ones(3), "y": torch.ones(4)})


cuts = pytest.mark.parametrize("cut", [gs.shard, lambda batch: next(iter(gs.Microbatches.split(batch, 2)))])


@cuts
def test_a_list_of_samples_is_refused(cut):
    samples = [(torch.ones(6), label) for label in range(40)]
    with refused("list of 40 items", "tuple", "Cut it yourself"):
        cut(samples)
    assert len(cut(tuple(samples))) == 40
    assert set(cut(["text"] * 40)) == {"text"}


def test_shard_refuses_a_loader():
    with refused("DataLoader(gs.shard(dataset))"):
        gs.shard(DataLoader([1]))


@cuts
def test_a_list_with_an_item_for_each_row_is_refused(cut):
    columns = [[0, 1], range(2), [[1], [2, 3, 4]], [{"id": 1}, {"id": 2}], ["a", None], [*torch.ones(2)]]
    for column in columns:
        with refused("'y' in the batch", "one item for each row", "tensor", "tuple"):
            cut({"x": torch.ones(2), "y": column})
    with refused("'y.0' in the batch"):
        cut({"x": torch.ones(4), "y": [[0, 1, 2, 3]]})
    for rows, setting in [(2, (224, 224)), (6, list(range(7))), (3, [224, 224]), (2, [])]:
        assert cut({"x": torch.ones(rows), "setting": setting})["setting"] == setting
    assert len(cut([torch.ones(2), torch.ones(2)])) == 2  # As a loader collates two fields of two rows.


def test_labels_in_an_array_are_cut_with_their_rows(ranks):
    batch = {"x": torch.arange(4), "y": np.array([{"id": row} for row in range(4)])}
    parts = ranks(2, lambda world: gs.shard(batch))
    assert [[item["id"] for item in part["y"]] for part in parts] == [[0, 1], [2, 3]]


class Squares:
    """A map-style data set that does not inherit from torch's."""

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index**2


def test_shard_of_ranges_and_data_sets(ranks):
    def job(world):
        subset = gs.shard(Squares())
        assert isinstance(subset, Subset)
        loader = DataLoader(gs.shard(TensorDataset(torch.arange(2))))
        return gs.shard(range(20, 0, -3)), list(subset), [int(x) for [x] in loader]

    assert ranks(3, job) == [
        (range(20, 11, -3), [0, 1, 4], [0]),
        (range(11, 5, -3), [9, 16], [1]),
        (range(5, 0, -3), [25, 36], []),
    ]
    with refused("ChainDataset", "islice"):
        gs.shard(ChainDataset([]))


class Unpadded(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))

    def __len__(self):
        return len(range(self.rank, len(self.dataset), self.num_replicas))


LOADERS = {
    "sampler": lambda rows, sampler: DataLoader(rows, 2, sampler=sampler),
    "batch sampler": lambda rows, sampler: DataLoader(rows, batch_sampler=BatchSampler(sampler, 2, False)),
    "whole batches": lambda rows, sampler: DataLoader(rows, None, sampler=BatchSampler(sampler, 2, False)),
    "lockstep": lambda rows, sampler: gs.lockstep(DataLoader(rows, 2, sampler=sampler)),
}


@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)
def test_evaluating_a_padded_loader_is_refused(ranks, make_loader):
    def job(world):
        def mean(loader):
            evaluate = gs.evaluate(lambda _, batch: gs.Mean(batch[0].sum(), len(batch[0])))
            return float(evaluate(torch.ones(()), gs.Microbatches(loader)))

        seven, six = (TensorDataset(torch.eye(rows)[0]) for rows in (7, 6))
        sampler = DistributedSampler(seven, shuffle=False)
        with refused("7 rows to 8", "gs.shard(dataset)"):
            mean(make_loader(seven, sampler))
        loaders = (
            DataLoader(seven, 2, sampler=Unpadded(seven)),
            make_loader(TensorDataset(torch.ones(7)), DistributedSampler(seven, drop_last=True)),
            make_loader(six, DistributedSampler(six)),
            DataLoader(gs.shard(seven)),
        )
        return list(map(mean, loaders))

    assert ranks(2, job) == [[1 / 7, 1, 1 / 6, 1 / 7]] * 2


def test_shard_and_lockstep_count_within_a_group(ranks):
    def job(world):
        group = dist.new_group([1, 2])
        if world.rank:
            return gs.shard(torch.arange(3), group=group).tolist(), list(
                gs.lockstep(range(world.rank), group=group)
            )
        with refused("group", "this rank belongs to"):
            gs.shard(torch.arange(3), group=group)

    assert ranks(3, job) == [None, ([0, 1], [0]), ([2], [0])]


@pytest.mark.parametrize("lengths", [(4, 3, 5), (2, 2, 2), (3, 0, 1), (0, 0, 0)])
def test_lockstep_ends_with_the_first_rank_or_with_fill_the_last(ranks, lengths):
    def job(world):
        items = range(lengths[world.rank])
        return list(gs.lockstep(items)), list(gs.lockstep(items, fill=None))

    for (short, long), length in zip(ranks(3, job), lengths, strict=True):
        assert short == list(range(min(lengths)))
        assert long == [*range(length), *[None] * (max(lengths) - length)]


def test_lockstep_is_lazy_and_does_not_restart_an_iterator(ranks):
    class Restarting:
        def __init__(self, length):
            self.length, self.asked = length, 0

        def __iter__(self):
            return self

        def __next__(self):
            self.asked += 1
            if self.asked % (self.length + 1) == 0:
                raise StopIteration
            return self.asked

    def job(world):
        source = Restarting(1 + 3 * world.rank)
        return [(item, source.asked) for item in gs.lockstep(source, fill=0)]

    assert ranks(2, job) == [[(1, 1), (0, 2), (0, 2), (0, 2)], [(1, 1), (2, 2), (3, 3), (4, 4)]]


@pytest.mark.parametrize(
    "fill", [torch.empty(0, 3).double(), gs.Microbatches([])], ids=["no rows", "abstain"]
)
def test_data_runs_out(ranks, fill):
    loaders = [
        [make_batch(10 * rank + n, 2 + rank + n) for n in range(count)]
        for rank, count in enumerate([4, 3, 0])
    ]

    def job(world):
        step = gs.grad(lambda params, batch: gs.Mean(row_losses(params, batch).sum(), len(batch)))
        history = [make_params()]
        for batch in gs.lockstep(loaders[world.rank], fill=fill):
            history.append(descend(history[-1], step(history[-1], batch)))
        return history

    expected = [make_params()]
    for number in range(4):
        rows = torch.cat([loader[number] for loader in loaders if number < len(loader)])
        expected.append(descend(expected[-1], plain_grad(lambda p, rows=rows: loss(p, rows), expected[-1])))
    results = ranks(3, job)
    assert_same_bits(results)
    assert_exact(results[0], expected)

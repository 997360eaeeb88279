"""Detection head: a predictor used three times and idle heads equal one process, with no option."""

import pytest
import torch
import torch.nn.functional as F

import gradsync as gs
from examples import detection_head
from tests.examples.common import assert_ranks_match, changes, run_forked
from tests.reference import module_grads


def make_batch(masked):
    batch = {name: x.double() for name, x in detection_head.make_batch(11, "cpu").items()}
    return batch | {"has_mask": torch.tensor([row in masked for row in range(11)])}


def plain(model, batch):
    features, boxes, rows = model.backbone(batch["images"]), batch["boxes"], batch["has_mask"]

    def refine(boxes):
        return boxes + model.box_predictor(torch.cat([features, boxes], dim=1))

    pixels = F.binary_cross_entropy_with_logits(
        model.mask_head(features), batch["images"].flatten(1), reduction="none"
    )
    values = {
        "box": F.mse_loss(refine(refine(batch["proposals"])), boxes),
        "keep": F.mse_loss(refine(boxes), boxes),
        "mask": pixels[rows].mean(1).sum() / rows.sum().clamp(min=1),
    }
    model.zero_grad()
    sum(values.values()).backward()
    return values, module_grads(model)


@pytest.mark.parametrize("size", [2, 4])
def test_each_step_equals_one_process(ranks, size):
    """The mask head runs on the first rank alone, then on none, then on the first and the last."""
    model = detection_head.Detector().double()
    batches = [make_batch(masked) for masked in ([0, 1], [], [0, 1, 10])]
    moved = {name: p.detach() + 0.1 * torch.randn_like(p) for name, p in model.named_parameters()}

    def job(world):
        step = detection_head.make_step(gs.functional(model)[1])
        return [step(moved, gs.shard(batch)) for batch in batches]

    results = ranks(size, job)
    model.load_state_dict(moved)
    assert_ranks_match(results, [plain(model, batch) for batch in batches])


def test_calling_the_predictor_itself_is_an_error_that_names_its_parameters():
    model, batch = detection_head.Detector().double(), make_batch([])
    params, apply = gs.functional(model)

    def loss(params):
        features, found = apply(params, batch["images"], batch["proposals"])
        return model.refine(features, found).sum()

    with pytest.raises(gs.UsageError, match=r"'box_predictor\.0\.weight'.*apply\.call"):
        gs.grad(loss)(params)


def test_the_script_learns_on_ranks(jobs):
    output = run_forked(jobs, "detection_head")
    assert [after < 0.6 * before for before, after in changes(output)] == [True, True, True]

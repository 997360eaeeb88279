"""DETR from `transformers`, unedited: a dict of losses with different counts, and images with no boxes."""

import contextlib

import pytest
import torch
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

import gradsync as gs
from tests.examples.common import assert_ranks_match
from tests.models.common import moved, on_route, plain_grads

QUERIES = 5


@contextlib.contextmanager
def in_float64():
    """DETR makes its class weights in the default dtype, on every call."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def make_model():
    torch.manual_seed(0)
    backbone = ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    config = DetrConfig(
        backbone_config=backbone,
        d_model=16,
        num_queries=QUERIES,
        num_labels=3,
        dropout=0.0,
        auxiliary_loss=True,
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
    )
    return DetrForObjectDetection(config).train()


def make_images(box_counts):
    labels = [
        {"class_labels": torch.randint(3, (n,)), "boxes": 0.2 + 0.3 * torch.rand(n, 4)} for n in box_counts
    ]
    return list(zip(torch.randn(len(labels), 3, 32, 32), labels, strict=True))


def collate(images):
    return {"pixel_values": torch.stack([x for x, _ in images]), "labels": [label for _, label in images]}


def make_step(config, apply, engine):
    def losses(params, batch):
        output = apply(params, **batch)
        images, boxes = len(batch["labels"]), sum(len(label["boxes"]) for label in batch["labels"])
        # The class loss is a weighted mean over queries, in which an unmatched query counts for a fraction.
        queries = boxes + config.eos_coefficient * (images * QUERIES - boxes)
        counts = {"loss_ce": queries, "loss_bbox": boxes, "loss_giou": boxes, "cardinality_error": images}
        found = output.loss_dict
        return {name: gs.Mean.of(found[name], counts[name.removesuffix("_0")]) for name in found}, output

    weights = {
        "loss_bbox": config.bbox_loss_coefficient,
        "loss_giou": config.giou_loss_coefficient,
        "cardinality_error": 0,
    }
    weights |= {f"{name}_0": weight for name, weight in weights.items()}
    return gs.value_and_grad(losses, weights=weights, has_aux=True, engine=engine)


@pytest.mark.parametrize(
    "box_counts",
    [(0, 3), (0, 0), (2, 0, 0, 0, 1, 4, 0)],
    ids=["one rank has none", "nobody has any", "mixed"],
)
@in_float64()
def test_the_dict_of_losses_equals_the_models_own_loss(ranks, box_counts, route):
    (params, twin), images = moved(make_model()), make_images(box_counts)

    def job(world):
        mine = images[world.rank :: world.size]
        pieces = gs.Microbatches(collate(mine[start : start + 2]) for start in range(0, len(mine), 2))
        with in_float64():
            given, apply = on_route(route, make_model(), params)
            (values, outputs), grads = make_step(twin.config, apply, "auto")(given, pieces)
        assert sum(len(output.pred_boxes) for output in outputs) == len(mine)
        assert not any(x.requires_grad for output in outputs for x in output.loss_dict.values())
        return values, grads

    results, expected = ranks(2, job), twin(**collate(images))
    for _, grads in results:  # A module's parameter that no rank used has no gradient.
        grads |= {name: torch.zeros_like(params[name]) for name, grad in grads.items() if grad is None}
    losses = {name: x for name, x in expected.loss_dict.items() if name.startswith("loss")}
    grads = plain_grads(twin, expected.loss)
    assert_ranks_match(
        [({name: values[name] for name in losses}, g) for values, g in results], (losses, grads)
    )
    for name in expected.loss_dict.keys() - losses.keys():  # The model computes these in float32.
        assert float(results[0][0][name]) == pytest.approx(float(expected.loss_dict[name]), rel=1e-6)


def test_the_func_engine_refuses_it_with_advice():
    model = make_model()
    params, apply = gs.functional(model)
    with pytest.raises(gs.UsageError, match='engine="autograd"'):
        make_step(model.config, apply, "func")(params, collate(make_images([1, 2])))


def test_ragged_labels_cannot_be_split_and_the_error_says_what_to_do():
    with pytest.raises(gs.UsageError, match=r"labels.*gs\.Microbatches\(\["):
        gs.Microbatches.split(collate(make_images([0, 3])), 2)

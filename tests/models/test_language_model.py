"""Tied-weight language models from `transformers`, unedited, against plain autograd."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BatchEncoding, GPT2Config, LlamaConfig

import gradsync as gs
from tests.examples.common import assert_ranks_match
from tests.models.common import moved, on_route, plain_grads

TOKENS = {"vocab_size": 23, "bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": True}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
CONFIGS = {
    "gpt2": GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=16, **NO_DROPOUT, **TOKENS),
    "llama": LlamaConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, **TOKENS
    ),
}
# Llama's norms compute in float32 whatever the model's dtype, and so does every model's own loss.
TOLERANCES = {"gpt2": 1e-10, "llama": 1e-6}


def make_model(kind, checkpointing=False, options=None):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[kind])).double().train()
    assert model.lm_head.weight is model.get_input_embeddings().weight
    if checkpointing:
        with warnings.catch_warnings():  # This name works in all of 5.x; later releases prefer another.
            warnings.filterwarnings("ignore", "`gradient_checkpointing_enable` is deprecated")
            model.gradient_checkpointing_enable(options)
    return model


def make_batch():
    """Padded rows with 1, 7, 0, 3 and 13 tokens to predict."""
    ids = torch.randint(23, (5, 14))
    mask = torch.arange(14) <= torch.tensor([1, 7, 0, 3, 13])[:, None]
    return BatchEncoding({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)})


def token_loss(logits, labels, reduction="mean"):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction=reduction)


def count(batch):
    return (batch.labels[:, 1:] != -100).sum()


def accumulate(world, kind, checkpointing, params, batch, engine, route):
    model = make_model(kind, bool(checkpointing), {"use_reentrant": checkpointing == "reentrant"})
    params, apply = on_route(route, model, params)
    runs = []
    next(m for name, m in model.named_modules() if name.endswith("0.mlp")).register_forward_pre_hook(
        lambda *_: runs.append(None)
    )

    def loss(params, piece):
        assert isinstance(piece, BatchEncoding)
        logits = apply(params, **piece, use_cache=False).logits
        return gs.Mean(token_loss(logits, piece.labels, "sum"), count(piece))

    pieces = gs.Microbatches.split(gs.shard(batch), 3)
    result = gs.value_and_grad(loss, engine=engine)(params, pieces)
    # A piece with no tokens to predict has no backward pass, and so no recomputation.
    assert len(runs) == sum(2 if checkpointing and count(piece) else 1 for piece in pieces)
    return result


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize(
    ("route", "engine", "checkpointing"),
    [
        *[("tree", "func", False), ("tree", "autograd", False), ("tree", "auto", True)],
        *[
            ("module", "func", False),
            ("module", "auto", False),
            ("module", "auto", True),
            ("module", "auto", "reentrant"),
        ],
    ],
)
def test_accumulation_is_exact_in_tokens(ranks, kind, route, engine, checkpointing):
    (params, twin), batch = moved(make_model(kind)), make_batch()
    results = ranks(2, accumulate, kind, checkpointing, params, batch, engine, route)
    loss = token_loss(twin(**batch).logits, batch.labels)
    assert_ranks_match(results, (loss, plain_grads(twin, loss)), TOLERANCES[kind])


def test_the_models_own_loss_is_exact_though_one_piece_gives_nan(ranks, engine, route):
    (params, twin), batch = moved(make_model("gpt2")), make_batch()
    assert twin(**{name: x[2:3] for name, x in batch.items()}).loss.isnan()

    def job(world):
        given, apply = on_route(route, make_model("gpt2"), params)
        step = gs.grad(lambda p, piece: gs.Mean.of(apply(p, **piece).loss, count(piece)), engine=engine)
        return step(given, gs.Microbatches.split(gs.shard(batch), 3))

    assert_ranks_match(ranks(2, job), plain_grads(twin, twin(**batch).loss), 1e-6)


def test_checkpointing_replays_the_dropout_of_the_first_pass(route):
    def with_dropout(model):
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.3
        return model

    (params, twin), batch = moved(with_dropout(make_model("gpt2"))), make_batch()
    params, apply = on_route(route, with_dropout(make_model("gpt2", checkpointing=True)), params)
    torch.manual_seed(1)
    grads = gs.grad(lambda p: apply(p, **batch, use_cache=False).loss)(params)
    torch.manual_seed(1)
    assert_close(grads, plain_grads(twin, twin(**batch).loss), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("engine", "reentrant", "advice"),
    [("func", False, 'engine="autograd"'), ("autograd", True, "use_reentrant=False")],
)
def test_checkpointing_that_cannot_work_says_what_does(engine, reentrant, advice):
    model, batch = make_model("gpt2", True, {"use_reentrant": reentrant}), make_batch()
    params, apply = gs.functional(model)
    with pytest.raises(gs.UsageError, match=advice):
        gs.grad(lambda p: apply(p, **batch, use_cache=False).loss, engine=engine)(params)


def test_the_output_and_its_cache_come_back_as_aux_and_decoding_goes_on(ranks, engine, route):
    (params, twin), ids = moved(make_model("gpt2")), torch.randint(23, (3, 6))

    def job(world):
        given, apply = on_route(route, make_model("gpt2"), params)

        def loss(params, ids):
            output = apply(params, ids, labels=ids, use_cache=True, output_hidden_states=True)
            return output.loss, output

        mine = gs.shard(ids)
        _, output = gs.grad(loss, has_aux=True, engine=engine)(given, mine[:, :-1])
        cache = output.past_key_values
        held = [output.logits, *output.hidden_states, *(layer.keys for layer in cache.layers)]
        assert not any(x.requires_grad for x in held)
        # A wrapper that had escaped from torch.func could not be copied.
        return copy.deepcopy(output), apply(given, mine[:, -1:], cache).logits.detach()

    results, expected = ranks(2, job), twin(ids)
    assert {type(output) for output, _ in results} == {type(expected)}
    logits = torch.cat([torch.cat([output.logits, last], dim=1) for output, last in results])
    assert_close(logits, expected.logits, rtol=0, atol=1e-12)


def test_a_model_output_is_a_batch_that_can_be_cut(ranks, engine):
    """Distillation: the teacher's whole output is sharded and split along with the inputs."""
    teacher, batch = make_model("gpt2"), make_batch()
    params, twin = moved(teacher)
    del batch["labels"]
    with torch.no_grad():
        taught = teacher(**batch, use_cache=False, output_hidden_states=True)

    def distance(output, target):
        assert type(output) is type(target)
        hidden = F.mse_loss(output.hidden_states[1], target.hidden_states[1])
        return F.mse_loss(output.logits, target.logits) + hidden

    def job(world):
        _, apply = gs.functional(make_model("gpt2"))

        def loss(params, piece):
            return distance(apply(params, **piece[0], output_hidden_states=True), piece[1])

        return gs.grad(loss, engine=engine)(params, gs.Microbatches.split(gs.shard((batch, taught)), 2))

    expected = plain_grads(twin, distance(twin(**batch, output_hidden_states=True), taught))
    assert_ranks_match(ranks(2, job), expected)


def test_save_pretrained_has_the_trained_weights_or_raises(route, tmp_path):
    model, twin, batch = make_model("llama"), make_model("llama"), make_batch()
    params, apply = (
        gs.functional(model) if route == "tree" else (model, lambda model, **batch: model(**batch))
    )
    opt, twin_opt = gs.optimizer(torch.optim.AdamW), torch.optim.AdamW(twin.parameters())
    step, opt_state = gs.grad(lambda params: apply(params, **batch).loss), opt.init(params)
    for _ in range(2):
        params, opt_state = opt.step(params, step(params), opt_state)
        twin_opt.zero_grad()
        twin(**batch).loss.backward()
        twin_opt.step()
    if route == "tree":
        for read in (lambda: model.save_pretrained(tmp_path), lambda: model.eval()(**batch)):
            with pytest.raises(gs.UsageError, match=r"gs\.assign_params"):
                read()
        gs.assign_params(model, params)
    model.save_pretrained(tmp_path)
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), twin.state_dict(), rtol=0, atol=1e-7
    )


@pytest.mark.parametrize("is_moved", [False, True])
def test_calling_the_tied_head_itself_is_an_error_that_names_it(ranks, engine, is_moved):
    ids = torch.randint(23, (4, 6))

    def job(world):
        model = make_model("gpt2")
        params, apply = gs.functional(model)

        def loss(params, ids):
            hidden = apply.call(params, lambda m: m.transformer(ids)).last_hidden_state
            return token_loss(model.lm_head(hidden), ids)

        with pytest.raises(gs.UsageError) as caught:
            gs.grad(loss, engine=engine)(moved(model)[0] if is_moved else params, gs.shard(ids))
        return str(caught.value)

    for message in ranks(2, job):
        assert "'lm_head.weight'" in message
        assert "apply.call" in message

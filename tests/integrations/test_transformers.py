"""`GradSyncTrainer` on two ranks, against plain autograd in one process."""

import pytest
import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel, Seq2SeqTrainer, Seq2SeqTrainingArguments

import gradsync as gs
from gradsync.integrations.transformers import GradSyncTrainer
from tests.integrations.common import CLIP, assert_trained_like, fresh_accelerate, spying
from tests.reference import refused

IDS = torch.randint(23, (24, 10), generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([1, 2, 9, 8, 0, 0, 7, 3] * 3)
"""Tokens to predict. In each step one rank has 3 and the other 27, and one batch has none."""
LABELS = IDS.where(torch.arange(10) <= LENGTHS[:, None], -100)
LABELS[:, 0] = -100  # Nothing predicts the first token, but for GPT-2 Trainer would count it.
DATASET = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]
ATOL = 1e-6  # The model's own loss is computed in float32.


def make_model(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 23, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 10}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **no_dropout)).double()


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def make_trainer(model, folder, cls=GradSyncTrainer, **options):
    class InOrder(cls):
        def _get_train_sampler(self, train_dataset=None):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "max_grad_norm": CLIP,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    args = Seq2SeqTrainingArguments(str(folder), **defaults | options)
    return InOrder(model, args, train_dataset=DATASET, optimizers=(make_optimizer(model), None))


@pytest.fixture(scope="module")
def expected():
    """The weights after three steps on the mean over all tokens, and each step's loss and gradient norm."""
    model, log = make_model(), []
    optimizer = make_optimizer(model)
    for ids, labels in zip(IDS.split(8), LABELS.split(8), strict=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(ids).logits[:, :-1].mT, labels[:, 1:])
        loss.backward()
        log.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()))
        optimizer.step()
    assert min(norm for _, norm in log) > CLIP
    return model.state_dict(), log


def test_uneven_token_counts_with_accumulation_clipping_and_logging(accelerate_ranks, tmp_path, expected):
    def job(world):
        trainer = make_trainer(make_model(seed=world.rank), tmp_path)
        with spying("sync_grads") as syncs, spying("all_gather") as checks:
            trainer.train()
        assert (syncs.call_count, checks.call_count) == (3, 0)
        assert trainer.model_wrapped is trainer.model
        log = [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history[:3]]
        return trainer.model.state_dict(), log

    assert_trained_like(accelerate_ranks(2, job), expected, atol=ATOL)


def test_saving_and_resuming(accelerate_ranks, tmp_path, expected):
    def job(world):
        first = make_trainer(make_model(), tmp_path, save_strategy="steps", save_steps=1, max_steps=1)
        first.train()
        first.accelerator.wait_for_everyone()
        resumed = make_trainer(make_model(seed=5), tmp_path)
        resumed.train(resume_from_checkpoint=True)
        return resumed.model.state_dict()

    assert_trained_like(accelerate_ranks(2, job), expected[0], atol=ATOL)


def test_another_subclass_that_evaluates_before_it_trains(accelerate_ranks, tmp_path, expected):
    class Both(GradSyncTrainer, Seq2SeqTrainer):
        pass

    def job(world):
        trainer = make_trainer(make_model(), tmp_path, Both)
        before = trainer.evaluate(DATASET)["eval_loss"]
        trainer.train()
        assert trainer.evaluate(DATASET)["eval_loss"] < before
        return trainer.model.state_dict()

    assert_trained_like(accelerate_ranks(2, job), expected[0], atol=ATOL)


@pytest.mark.parametrize("first", ["train", "evaluate"])
def test_a_model_that_an_earlier_call_compiled_is_synced(accelerate_ranks, tmp_path, expected, first):
    def job(world):
        trainer = make_trainer(make_model(), tmp_path, torch_compile_backend="eager")
        trainer.eval_dataset = DATASET
        with torch.compiler.set_stance("force_eager"):  # Only the wrapper matters here.
            getattr(trainer, first)()
            assert trainer.model_wrapped is not trainer.model
            start = make_model(seed=world.rank if first == "evaluate" else 0)
            trainer.model.load_state_dict(start.state_dict())
            trainer.optimizer.state.clear()
            with spying("sync_grads") as syncs:
                trainer.train()
        return trainer.model.state_dict(), syncs.call_count

    assert_trained_like(accelerate_ranks(2, job), (expected[0], 3), atol=ATOL)


def test_mixed_precision_applies(accelerate_ranks, tmp_path, expected):
    def job(world):
        model, dtypes = make_model().float(), set()
        model.lm_head.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
        make_trainer(model, tmp_path, bf16=True).train()
        assert dtypes == {torch.bfloat16}
        return model.state_dict()

    assert_trained_like(accelerate_ranks(2, job), expected[0], atol=5e-4)


def test_a_training_step_with_a_plain_backward_is_an_error(accelerate_ranks, tmp_path):
    class Bypassing(GradSyncTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            loss.backward()
            return loss.detach()

    def job(world):
        with pytest.raises(gs.ReplicaError, match=r"not synced.*accelerator\.backward"):
            make_trainer(make_model(), tmp_path, Bypassing, max_steps=1).train()

    accelerate_ranks(2, job)


def test_a_model_that_was_loaded_split_is_refused(tmp_path, monkeypatch):
    model = make_model()
    monkeypatch.setattr(GPT2LMHeadModel, "is_distributed_loading_by_transformers", True, raising=False)
    with fresh_accelerate(), refused("split over the ranks", "distributed_config"):
        make_trainer(model, tmp_path)

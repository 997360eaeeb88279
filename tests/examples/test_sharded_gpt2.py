"""The sharded fine-tuning, on a small random GPT-2."""

import copy
import types

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

import gradsync as gs
from examples import sharded_gpt2
from tests.examples.common import assert_ranks_match
from tests.reference import assert_same_bits

BATCH_SIZE = 5


def small_model(dropout):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 129, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, initializer_range=0.5, **sizes, **rates)
    torch.manual_seed(0)
    return GPT2LMHeadModel(config).double()


def rows():
    def tokenizer(text, verbose):
        return types.SimpleNamespace(input_ids=list(text[:4000].encode("ascii", "ignore")))

    return sharded_gpt2.read_rows(tokenizer, 8)


def train(world, folder, steps, dropout):
    run = sharded_gpt2.train(small_model(dropout), rows(), folder, steps, BATCH_SIZE, save_every=2)
    moment = run["opt_state"]["transformer.wte.weight"]["exp_avg"]
    assert len(moment.to_local()) == len(torch.arange(129).chunk(world.size)[world.rank])
    return gs.replicate(run)


def test_it_equals_one_process_through_a_resume_on_another_number_of_ranks(ranks, tmp_path):
    model = small_model(0.0)
    original, opt = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), lr=sharded_gpt2.LEARNING_RATE)
    for number in range(5):
        tokens = sharded_gpt2.make_batch(rows(), number, BATCH_SIZE)
        logits, theirs = model(tokens[:, :-1]).logits, original(tokens[:, :-1]).logits.detach().softmax(2)
        divergence = (theirs * (theirs.log() - logits.log_softmax(2))).sum(2).mean()
        opt.zero_grad()
        (F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:]) + 0.5 * divergence).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()

    ranks(2, train, tmp_path, 3, 0.0)
    results = ranks(3, train, tmp_path, 5, 0.0)
    assert_ranks_match([run["params"] for run in results], dict(model.named_parameters()), 1e-11)


def test_a_resume_is_bit_for_bit_with_dropout(ranks, tmp_path):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    ranks(2, train, broken, 3, 0.1)
    (broken / "step-00000004").mkdir()  # A save that was cut short.
    assert_same_bits(ranks(2, train, broken, 5, 0.1) + ranks(2, train, unbroken, 5, 0.1))
    assert [path.name for path in broken.iterdir()] == ["step-00000005"]
    # A run that started afresh would not return five steps' result when asked for one.
    assert [run["step"] for run in ranks(2, train, broken, 1, 0.1)] == [5, 5]

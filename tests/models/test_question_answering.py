"""Question-answering models from `transformers`, under the example's step, against plain autograd."""

import re
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import (
    AutoModelForQuestionAnswering,
    BatchEncoding,
    BertConfig,
    BertTokenizer,
    DistilBertConfig,
)

import gradsync as gs
from examples import question_answering
from tests.examples.common import assert_ranks_match
from tests.models.common import moved, plain_grads

LENGTH = 9
CONFIGS = {
    "distilbert": DistilBertConfig(
        vocab_size=23, dim=16, hidden_dim=32, n_layers=2, n_heads=2, max_position_embeddings=LENGTH
    ),
    "bert": BertConfig(
        vocab_size=23, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    ),
}


@pytest.mark.parametrize(("kind", "size"), [("distilbert", 2), ("bert", 3)])
def test_start_and_end_losses_equal_the_models_own_loss(ranks, kind, size):
    """Five starts and three ends count, and some pieces have neither."""
    model = AutoModelForQuestionAnswering.from_config(CONFIGS[kind]).double().eval()
    params, twin = moved(model)
    mask = torch.arange(LENGTH) < torch.tensor([9, 5, 7, 4, 9, 9, 6])[:, None]
    inputs = BatchEncoding({"input_ids": torch.randint(23, (7, LENGTH)), "attention_mask": mask.long()})
    out = question_answering.IGNORED
    spans = torch.tensor([[out, out], [out, out], [3, 5], [0, 2], [7, out], [8, out], [4, 4]])

    def job(world):
        gs.assign_params(model, params)
        (values, outputs), grads = question_answering.step(
            model, gs.Microbatches.split(gs.shard((inputs, spans)), 2)
        )
        return ((values["start"] + values["end"]) / 2, grads), outputs

    results = ranks(size, job)
    starts, ends = spans.where(spans != out, LENGTH).T  # The model ignores positions beyond the window.
    expected = twin(**inputs, start_positions=starts, end_positions=ends)
    assert_ranks_match([result for result, _ in results], (expected.loss, plain_grads(twin, expected.loss)))
    outputs = [output for _, outputs in results for output in outputs]
    assert {type(output) for output in outputs} == {type(expected)}
    assert_close(
        torch.cat([output.end_logits for output in outputs]), expected.end_logits, rtol=0, atol=1e-12
    )


def test_the_example_trains_and_reloads_what_it_saved_with_the_same_score(tmp_path, monkeypatch, capsys):
    text = " ".join(part for row in question_answering.QUESTIONS for part in row).lower()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(re.findall(r"\w+|[?.,]", text)))]
    BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(tmp_path / "start")
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    AutoModelForQuestionAnswering.from_config(config).save_pretrained(tmp_path / "start")
    arguments = [str(tmp_path / "trained"), f"--model={tmp_path / 'start'}", "--steps=200", "--lr=0.003"]
    monkeypatch.setattr(sys, "argv", ["question_answering.py", *arguments])
    question_answering.main()
    scores = re.findall(r"^(?:trained|reloaded): (.*)$", capsys.readouterr().out, re.M)
    assert len(scores) == 2
    assert scores[0] == scores[1]
    assert scores[0].startswith("6 of 6")

"""The sharded fine-tuning, on a small random Llama."""

import multiprocessing
import os
import signal
import types
from unittest import mock

import torch
import torch.nn.functional as F

import gradsync as gs
from tests.blocks.common import small_units
from tests.jobs import results_of, torchrun_variables
from tests.ranks import free_port

BATCH_SIZE, STEPS = 5, 5


def forked(size, fn):
    """The exit codes of `fn(rank)` on `size` ranks. They are forks, so transformers is imported once."""
    port = free_port()

    def start(rank):
        os.environ.update({name: str(x) for name, x in torchrun_variables(rank, size, port).items()})
        gs.init(device="cpu", timeout=60)
        try:
            with small_units():
                fn(rank)
        except gs.RankLostError:
            os._exit(3)
        gs.all_sum(torch.ones(()))  # Rank 0 keeps the store, so no rank leaves before all are done.

    processes = [multiprocessing.get_context("fork").Process(target=start, args=(n,)) for n in range(size)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def one_process(example, model, rows):
    opt = torch.optim.AdamW(model.parameters(), lr=example.LEARNING_RATE)

    def score(tokens):
        """The mean log-probability of each row's second half."""
        return model(tokens).logits[:, 3:-1].log_softmax(2).gather(2, tokens[:, 4:, None]).mean((1, 2))

    for number in range(STEPS):
        chosen, rejected = example.make_batch(rows, number, BATCH_SIZE)
        opt.zero_grad()
        preference = -F.logsigmoid(score(chosen) - score(rejected)).mean()
        (model(chosen, labels=chosen).loss + 0.5 * preference).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()


def test_it_is_killed_on_four_ranks_resumes_on_three_and_equals_one_process(jobs, tmp_path):
    def job(_):
        from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

        from examples import sharded_llama as example

        sizes = {"vocab_size": 129, "hidden_size": 8, "intermediate_size": 10, "num_attention_heads": 2}
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes))
        model.save_pretrained(source := tmp_path / "source", max_shard_size="3KB")
        rows = example.read_rows(
            lambda text, verbose: types.SimpleNamespace(
                input_ids=list(text[:4000].encode("ascii", "ignore"))
            ),
            8,
        )
        make_batch = example.make_batch

        def killed(rank):
            def batch_or_death(rows, number, size):
                if (rank, number) == (1, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                return make_batch(rows, number, size)

            with mock.patch.object(example, "make_batch", batch_or_death):
                example.train(example.build(source), source, rows, tmp_path, STEPS, BATCH_SIZE, save_every=2)

        def resumed(rank):
            with mock.patch.object(example, "make_batch", side_effect=make_batch) as spy:
                trained = example.build(source)
                example.train(trained, source, rows, tmp_path, STEPS, BATCH_SIZE, save_every=2)
            assert [call.args[1] for call in spy.call_args_list] == [2, 3, 4]
            example.export(trained, tmp_path / "exported")

        codes = forked(4, killed), forked(3, resumed)
        start = {name: x.clone() for name, x in model.state_dict().items()}
        one_process(example, model, rows)
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
        return codes, *({n: x - start[n] for n, x in m.state_dict().items()} for m in (exported, model))

    [(codes, found, expected)] = results_of(jobs(1, job, deadline=240))
    assert codes == ([3, -signal.SIGKILL, 3, 3], [0, 0, 0])
    assert all(change.abs().max() > 1e-5 for change in expected.values())
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)

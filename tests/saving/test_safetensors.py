"""Loading folders as Hugging Face writes them."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import gradsync as gs
from tests.reference import refused
from tests.saving.common import assert_identical, net, on_meta, whole


def test_a_tied_llama_from_the_meta_device_has_one_processs_gradient(ranks, tmp_path):
    def work(world):
        from peft import LoraConfig, get_peft_model
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=11, tie_word_embeddings=True, initializer_range=0.5, **sizes)
        if world.is_main:
            LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path, max_shard_size=1000)
        torch.distributed.barrier()
        assert len(list(tmp_path.glob("*.safetensors"))) > 1
        plain, tokens = (
            LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32),
            torch.randint(11, (4, 5)),
        )
        tokens = gs.broadcast(tokens)
        plain(tokens, labels=tokens).loss.backward()

        model = on_meta(lambda: LlamaForCausalLM(config).float())
        gs.load(tmp_path, gs.distribute(model, init=model._init_weights))
        params, apply = gs.functional(model)
        grads = gs.grad(lambda p, x: apply(p, x, labels=x).loss)(params, gs.shard(tokens))
        assert_close(gs.replicate(grads), {name: x.grad for name, x in plain.named_parameters()})

        def init(sub):
            base._init_weights(sub)
            if hasattr(sub, "lora_A"):
                sub.reset_lora_parameters("default", True)

        base = on_meta(lambda: LlamaForCausalLM(config).float())
        lora = gs.distribute(get_peft_model(base, LoraConfig(r=2)), init=init)
        gs.load(tmp_path, base, strict=False)
        assert sum(x.to_local().numel() for x in lora.parameters()) < 0.52 * lora.num_parameters()
        with gs.gathered(lora):
            assert_close(lora(tokens).logits, plain(tokens).logits)

    ranks(2, work)


@pytest.fixture
def state():
    return {name: x.clone() for name, x in net(0).state_dict().items()}


def test_paths_as_users_give_them(tmp_path, monkeypatch, state):
    folder = tmp_path / "my models" / "é [1]"
    folder.mkdir(parents=True)
    del state["embed.weight"]  # Either name of a tie will do.
    save_file(state, tmp_path / "blob")
    (folder / "weights.safetensors").symlink_to(tmp_path / "blob")  # As in Hugging Face's cache.
    (folder / "._weights.safetensors").write_text("macOS leaves these in archives.")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    for path in (".", "~/my models/é [1]/", folder, "weights.safetensors"):
        assert_identical(whole(gs.load(path, net(1))), whole(net(0)))
    gs.save("~/run/", net(0))
    (tmp_path / "link").symlink_to(shutil.move(tmp_path / "run", folder / "moved"))
    gs.save("../../link", gs.load(tmp_path / "link", net(1)))
    assert_identical(whole(gs.load("moved", net(1))), whole(net(0)))


def test_files_that_do_not_fit_are_refused_before_anything_is_written(tmp_path, state):
    model, file = net(1), tmp_path / "a.safetensors"
    with refused("no finished save and no safetensors"):
        gs.load(tmp_path, model)
    save_file(state | {"head.weight": state["head.weight"] + 1}, file)
    with refused("'embed.weight' and 'head.weight' are tied"):
        gs.load(tmp_path, model)
    save_file(state | {"gain": torch.tensor(1)}, file)
    with refused("int64[] for 'gain'"):
        gs.load(tmp_path, model)
    save_file({f"module.{name}": x for name, x in state.items()}, file)
    with refused("lacks 'gain'", "has 'module."):
        gs.load(tmp_path, model, strict=False)
    shutil.copy(file, tmp_path / "b.safetensors")
    with refused("Both", "b.safetensors"):
        gs.load(tmp_path, model)
    (tmp_path / "a.safetensors.index.json").write_text('{"weight_map": {"gain": "c.safetensors"}}')
    with refused("c.safetensors is damaged or missing"):
        gs.load(tmp_path, model)
    for content in (file.read_bytes()[:-1], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        file.write_bytes(content)
        with refused("a.safetensors is damaged"):
            gs.load(file, model)
    assert_identical(whole(model), whole(net(1)))

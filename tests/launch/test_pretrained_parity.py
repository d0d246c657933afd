"""`load_pretrained` and `export_pretrained` beside `from_pretrained` and `save_pretrained`."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import shardkeep
from harness import needs, torchrun
from tests.support import architectures as zoo

needs.module("transformers")

from shardkeep.launch.huggingface import export_pretrained, load_pretrained  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.host]


def load_and_save(rank, name, source, folder):
    """Rank 1 exports, to show that this takes neither rank 0 nor any other rank."""
    model = zoo.sharded(zoo.on_meta(name, source))
    load_pretrained(source, model)
    stock = zoo.kind(name).from_pretrained(source)
    zoo.assert_equal_models(model, stock)
    shardkeep.save({"model": model}, folder / "run")
    if rank:
        export_pretrained(folder / "run", folder / "ours", model)
    else:
        stock.save_pretrained(folder / "stock")


@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
def test_a_sharded_meta_model_loads_and_exports_as_stock_does(ranks, tmp_path, name):
    zoo.tiny(name).save_pretrained(tmp_path / "source")
    ranks.run(2, load_and_save, name, tmp_path / "source", tmp_path)
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "stock")
    fresh = zoo.on_meta(name, tmp_path / "source")
    export_pretrained(tmp_path / "run", tmp_path / "fresh", fresh)
    zoo.assert_equal_folders(tmp_path / "fresh", tmp_path / "source")
    shardkeep.export(tmp_path / "run", f"{tmp_path}/no model/", only="model")
    zoo.assert_equal_folders(tmp_path / "no model", tmp_path / "stock")


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("BertForPreTraining", "google-bert/bert-base-uncased"),
        ("GPT2LMHeadModel", "distilbert/distilgpt2"),
    ],
)
def test_a_published_model_loads_and_exports_as_stock_does(ranks, tmp_path, name, source):
    def from_the_hub(rank):
        with needs.hub():
            load_and_save(rank, name, source, tmp_path)

    needs.hub_file(source, "model.safetensors")
    ranks.run(2, from_the_hub)
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "stock")
    shutil.rmtree(tmp_path)


def read_bytes():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux")
def test_each_rank_reads_only_its_part_of_fused_experts(ranks, tmp_path):
    name = "MixtralForCausalLM"
    zoo.tiny(name, num_local_experts=4, intermediate_size=8192).save_pretrained(tmp_path)

    def load(rank):
        load_pretrained(tmp_path, zoo.sharded(zoo.on_meta(name, tmp_path)))  # It imports much.
        model, before = zoo.sharded(zoo.on_meta(name, tmp_path)), read_bytes()
        load_pretrained(tmp_path, model)
        return read_bytes() - before

    for count in ranks.run(2, load):
        assert 0.49 < count / (tmp_path / "model.safetensors").stat().st_size < 0.52


def loss_after_a_step(model):
    tokens = torch.arange(3, 19).view(2, 8)
    optimizer = torch.optim.SGD([it for it in model.parameters() if it.requires_grad], lr=0.1)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    return model(tokens, labels=tokens).loss.item()


def test_a_wrapped_model_with_uneven_shards_trains_as_the_stock_one_and_loads_again(
    ranks, tmp_path
):
    name = "Qwen3ForCausalLM"
    zoo.tiny(name).save_pretrained(tmp_path / "source")

    def train(rank):
        from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

        model = zoo.on_meta(name, tmp_path / "source")
        for layer in model.model.layers:
            layer.mlp = checkpoint_wrapper.checkpoint_wrapper(layer.mlp)
        model = zoo.sharded(model)
        stock = zoo.kind(name).from_pretrained(tmp_path / "source")
        expected = pytest.approx(loss_after_a_step(stock), rel=1e-5)
        for _ in range(2):  # The second time, a forward pass has left the root unsharded.
            load_pretrained(tmp_path / "source", torch.compile(model))
            model.zero_grad()
            assert loss_after_a_step(model) == expected

    ranks.run(2, train)


@pytest.mark.parametrize("shape", [(1, 2), (2, 2)], ids=["tp", "fsdp2 and tp"])
def test_tensor_parallel_pieces_are_cut_from_converted_weights(ranks, tmp_path, shape):
    name = "NomicBertModel"  # Its query, key and value are one tensor in the file.
    zoo.tiny(name).save_pretrained(tmp_path)

    def load(rank):
        from torch.distributed.tensor import parallel

        model, mesh = zoo.on_meta(name, tmp_path), zoo.mesh(*shape)
        plan = dict.fromkeys(("q_proj", "k_proj", "v_proj"), parallel.ColwiseParallel())
        plan["o_proj"] = parallel.RowwiseParallel()
        for layer in model.layers:
            parallel.parallelize_module(layer.self_attn, mesh["tp"], plan)
        load_pretrained(tmp_path, zoo.sharded(model, mesh["dp"]) if shape[0] > 1 else model)
        assert model.layers[0].self_attn.o_proj.weight.placements[-1].is_shard(1)
        zoo.assert_equal_models(model, zoo.kind(name).from_pretrained(tmp_path))

    ranks.run(shape[0] * shape[1], load)


@pytest.mark.parametrize("how", [{"fsdp_size": 2}, {"tp_size": 2}], ids=str)
def test_a_model_that_transformers_has_sharded_loads_and_exports(ranks, tmp_path, how):
    name, sizes = "MixtralForCausalLM", {"num_local_experts": 4, "vocab_size": 68}
    for folder in ("other", "source"):
        zoo.tiny(name, **sizes).save_pretrained(tmp_path / folder)

    def load(rank):
        from transformers.distributed import DistributedConfig

        def stock(folder):
            config = DistributedConfig(**how)
            return zoo.kind(name).from_pretrained(tmp_path / folder, distributed_config=config)

        def pieces(model):
            return {k: getattr(v, "_local_tensor", v) for k, v in model.state_dict().items()}

        model = stock("other")
        load_pretrained(tmp_path / "source", model)
        torch.testing.assert_close(pieces(model), pieces(stock("source")), rtol=0, atol=0)
        shardkeep.save({"model": model}, tmp_path / "run")
        if rank:
            export_pretrained(tmp_path / "run", tmp_path / "ours", model)

    ranks.run(2, load)
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "source")


def test_a_new_head_is_the_one_that_rank_0_would_get_from_stock(ranks, tmp_path):
    zoo.tiny("BertForMaskedLM").bert.save_pretrained(tmp_path)
    name = "BertForTokenClassification"

    def load(rank):
        model = zoo.sharded(zoo.on_meta(name, tmp_path, num_labels=5))
        own = torch.manual_seed(rank).get_state()
        with pytest.warns(shardkeep.CheckpointWarning, match="classifier.weight, classifier.bias"):
            load_pretrained(tmp_path, model)
        assert torch.equal(torch.get_rng_state(), own) == bool(rank)
        torch.manual_seed(0)
        zoo.assert_equal_models(model, zoo.kind(name).from_pretrained(tmp_path, num_labels=5))

    ranks.run(2, load)


def test_lora_on_a_sharded_meta_model_trains_and_exports_an_adapter_that_peft_opens(
    ranks, tmp_path
):
    peft, name = needs.module("peft"), "LlamaForCausalLM"
    zoo.tiny(name).save_pretrained(tmp_path / "base")
    tokens = torch.arange(3, 19).view(2, 8)

    def train(rank):
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, modules_to_save=["lm_head"])
        model = zoo.sharded(peft.get_peft_model(zoo.on_meta(name, tmp_path / "base"), config))
        load_pretrained(tmp_path / "base", model)
        stock = zoo.kind(name).from_pretrained(tmp_path / "base")
        torch.testing.assert_close(model(tokens).logits, stock(tokens).logits)
        loss_after_a_step(model)
        shardkeep.save({"model": shardkeep.Trainable(model)}, tmp_path / "run")
        if rank:
            export_pretrained(tmp_path / "run", tmp_path / "adapter", model)
        return model(tokens).logits.detach()

    trained = ranks.run(2, train)[0]
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(opened(tokens).logits, trained)
    assert all(it.any() for key, it in opened.named_parameters() if "lora_" in key)


def test_one_ranks_error_is_every_ranks_and_leaves_the_model_on_meta(ranks, tmp_path):
    name = "LlamaForCausalLM"
    zoo.tiny(name).save_pretrained(tmp_path)

    def load(rank):
        model = zoo.on_meta(name, tmp_path, vocab_size=67 + rank)
        with pytest.raises(shardkeep.StateMismatchError, match=r"\(67, 32\) in .* \(68, 32\) here"):
            load_pretrained(tmp_path, model)
        assert all(it.is_meta for it in model.parameters())

    ranks.run(2, load)


def test_sharding_that_contradicts_the_ties_is_loud(ranks, tmp_path):
    name = "Qwen3ForCausalLM"
    tied = zoo.tiny(name)
    tied.save_pretrained(tmp_path / "tied")
    zoo.tiny(name, tie_word_embeddings=False).save_pretrained(tmp_path / "untied")

    def load(rank):
        model = zoo.sharded(zoo.on_meta(name, tmp_path / "tied"))
        with pytest.raises(shardkeep.StateMismatchError, match="one sharded tensor"):
            load_pretrained(tmp_path / "untied", model)
        model = zoo.on_meta(name, tmp_path / "tied")
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
        with pytest.warns(shardkeep.CheckpointWarning, match="sharded or placed apart"):
            load_pretrained(tmp_path / "tied", zoo.sharded(model))
        return model.lm_head.weight.full_tensor().detach()

    assert torch.equal(ranks.run(2, load)[1], tied.lm_head.weight)


def test_the_example_fine_tunes_and_exports_a_model_that_transformers_opens(tmp_path):
    name = "GPT2LMHeadModel"
    before = zoo.tiny(name)
    before.save_pretrained(tmp_path / "source")
    example = torchrun.REPOSITORY / "examples" / "finetune_pretrained.py"
    torchrun.run(2, example, tmp_path / "run", "--model", tmp_path / "source", "--steps", 2)
    after, report = zoo.kind(name).from_pretrained(tmp_path / "run-hub", output_loading_info=True)
    assert not any(report.values())
    assert after.dtype == torch.bfloat16
    saved = shardkeep.load(tmp_path / "run", only="model/lm_head.weight")
    assert torch.equal(after.lm_head.weight, saved.bfloat16())
    assert not torch.equal(saved, before.lm_head.weight)

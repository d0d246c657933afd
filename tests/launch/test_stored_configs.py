"""A checkpoint of a transformers or PEFT model exports with no model, and merges its adapters."""

import copy
import json
import sys

import pytest
import torch

import shardkeep
from harness import needs
from shardkeep import CheckpointWarning, StateMismatchError, UnsupportedStateError, UsageError
from shardkeep.launch._core import view_expressions
from tests.support import architectures as zoo

transformers, peft = needs.module("transformers"), needs.module("peft")
export_pretrained = needs.module("shardkeep.launch.huggingface").export_pretrained

pytestmark = [pytest.mark.slow, pytest.mark.host]
LLAMA, TOKENS = "LlamaForCausalLM", torch.arange(3, 11)[None]
Lora = peft.LoraConfig


def published(tmp_path, name=LLAMA, **changes):
    zoo.tiny(name, **changes).save_pretrained(tmp_path / "base")
    return zoo.kind(name).from_pretrained(tmp_path / "base")


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.rand_like(parameter) * parameter.requires_grad / 8)
    return model.eval()


def saved(tmp_path, entry):
    with shardkeep.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(7, {"model": entry})
    return tmp_path / "run"


def test_the_configs_are_those_of_the_save_and_a_restore_does_not_see_them(tmp_path):
    model = published(tmp_path)
    with shardkeep.Checkpointer(tmp_path / "run") as checkpointer:
        for step in (1, 2):
            model.generation_config.max_new_tokens = model.config.pad_token_id = step
            checkpointer.save(step, {"model": torch.compile(model)})
            model.save_pretrained(tmp_path / f"stock-{step}")
    for step in (1, 2):
        export_pretrained(tmp_path / "run", tmp_path / f"ours-{step}", step=step)
        zoo.assert_equal_folders(tmp_path / f"ours-{step}", tmp_path / f"stock-{step}")
        assert shardkeep.verify(tmp_path / f"ours-{step}").step == step
    assert shardkeep.load(tmp_path / "run", only="model")._metadata == model.state_dict()._metadata
    shardkeep.restore(tmp_path / "run", {"model": (other := zoo.tiny(LLAMA))})
    zoo.assert_equal_models(other, model)


def test_a_model_inside_another_module_is_found_by_its_path(tmp_path):
    model = published(tmp_path)
    outer = torch.nn.ModuleDict({"policy": model, "value": torch.nn.Linear(2, 1)})
    shardkeep.export(saved(tmp_path, outer), f"{tmp_path}/hub/", only="model/policy")
    zoo.assert_equal_folders(tmp_path / "hub", tmp_path / "base")


ADAPTERS = {
    "lora": Lora(task_type="CAUSAL_LM", lora_alpha=3, modules_to_save=["norm"]),
    "pissa": Lora(init_lora_weights="pissa", r=2),
    "ia3": peft.IA3Config(),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("kind", [*ADAPTERS, "two", "added"])
def test_an_adapter_needs_no_model(tmp_path, kind):
    model = published(tmp_path)
    if kind == "added":
        model.add_adapter(Lora())
    else:
        model = peft.get_peft_model(model, copy.deepcopy(ADAPTERS.get(kind, Lora())))
    if kind == "two":
        model.add_adapter("second", Lora(r=3))
        model.set_adapter("second")
    trained(model).save_pretrained(tmp_path / "stock")
    run = saved(tmp_path, model if kind == "two" else shardkeep.Trainable(model))
    shardkeep.export(run, f"{tmp_path}/ours/", only="model")
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "stock")


def test_a_model_that_contradicts_the_stored_config_is_refused(tmp_path):
    base = published(tmp_path)
    run = saved(tmp_path, peft.get_peft_model(copy.deepcopy(base), Lora(lora_alpha=8)))
    other = peft.get_peft_model(copy.deepcopy(base), Lora(lora_alpha=64))
    with pytest.raises(StateMismatchError, match=r"lora_alpha \(8 there, 64 here\)"):
        export_pretrained(run, tmp_path / "hub", other)
    other = zoo.on_meta(LLAMA, tmp_path / "base", rms_norm_eps=0.5)
    with pytest.raises(StateMismatchError, match="rms_norm_eps"):
        export_pretrained({"model": base}, tmp_path / "hub", other)
    assert not (tmp_path / "hub").exists()


def test_what_training_has_set_is_written_though_the_given_model_lacks_it(tmp_path):
    model = published(tmp_path)
    model.config.use_cache, model.config.pad_token_id = False, 9
    model.generation_config.max_new_tokens = 5
    model.save_pretrained(tmp_path / "stock")
    export_pretrained({"model": model}, tmp_path / "ours", zoo.on_meta(LLAMA, tmp_path / "base"))
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "stock")


class Custom(transformers.LlamaForCausalLM):
    pass


@pytest.mark.parametrize("oddity", ["its own class", "another tensor", "no transformers"])
def test_export_keeps_every_tensor_of_a_model_that_it_cannot_build(tmp_path, monkeypatch, oddity):
    model = published(tmp_path)
    if oddity == "its own class":
        model = Custom(model.config)
    elif oddity == "another tensor":
        model.value_head = torch.nn.Linear(2, 1)
    else:
        monkeypatch.setitem(sys.modules, "shardkeep.launch.huggingface.exporting", None)
    with pytest.warns(CheckpointWarning, match="gets the saved tensors and no config"):
        shardkeep.export(saved(tmp_path, model), f"{tmp_path}/hub/", only="model")
    torch.testing.assert_close(dict(shardkeep.load(tmp_path / "hub")), dict(model.state_dict()))


def test_no_code_that_a_checkpoint_names_is_run(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    model = peft.get_peft_model(published(tmp_path), Lora())
    vars(model.peft_config["default"]).update(megatron_config={"a": 1}, megatron_core="planted")
    export_pretrained({"model": model}, tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 8

    model = Custom(model.config)
    monkeypatch.setattr(Custom, "__module__", "planted")
    with pytest.raises(UnsupportedStateError, match=r"needs the class planted\.Custom"):
        export_pretrained({"model": model}, tmp_path / "hub")
    assert not (tmp_path / "ran").exists()


def test_a_weight_that_trains_outside_the_adapter_is_named_without_a_model(tmp_path):
    model = peft.get_peft_model(published(tmp_path), Lora())
    model.get_base_model().model.norm.requires_grad_(True)
    with pytest.warns(CheckpointWarning, match=r"also trains base_model\.model\.model\.norm"):
        export_pretrained(saved(tmp_path, shardkeep.Trainable(model)), tmp_path / "hub")


MERGES = {
    "plain": (LLAMA, Lora(target_modules="all-linear", lora_alpha=3, rank_pattern={"q_proj": 2})),
    "rslora and a head": (LLAMA, Lora(use_rslora=True, modules_to_save=["lm_head"])),
    "dora": (LLAMA, Lora(use_dora=True)),
    "embedding": (LLAMA, Lora(target_modules=["embed_tokens"])),
    "tokens": (LLAMA, Lora(trainable_token_indices=[3, 5])),
    "transposed": ("GPT2LMHeadModel", Lora(fan_in_fan_out=True)),
    "biases": ("GPT2LMHeadModel", Lora(fan_in_fan_out=True, lora_bias=True, bias="all")),
    "fused experts": ("MixtralForCausalLM", Lora(r=2, target_parameters=["experts.down_proj"])),
}


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings|tied)")
@pytest.mark.parametrize("whole", [False, True], ids=["from the base", "from the checkpoint"])
@pytest.mark.parametrize("case", MERGES)
def test_a_merge_gives_what_peft_gives(tmp_path, case, whole):
    name, config = MERGES[case]
    base = published(tmp_path, name, tie_word_embeddings=name != LLAMA)
    model = trained(peft.get_peft_model(base, copy.deepcopy(config)))
    run = saved(tmp_path, model if whole else shardkeep.Trainable(model))
    export_pretrained(run, tmp_path / "ours", merge=True)
    model.merge_and_unload().save_pretrained(tmp_path / "stock")
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "stock", 1e-6)


@pytest.mark.parametrize("merges_first", [False, True])
def test_an_adapter_and_a_whole_model_never_share_a_folder(tmp_path, merges_first):
    run = saved(tmp_path, trained(peft.get_peft_model(published(tmp_path), Lora(r=2))))
    export_pretrained(run, tmp_path / "out", merge=merges_first)
    with pytest.raises(shardkeep.UsageError, match="would apply the one to the other"):
        export_pretrained(run, tmp_path / "out", merge=not merges_first)
    export_pretrained(run, tmp_path / "out", merge=not merges_first, overwrite=True)
    left = {it.name for it in (tmp_path / "out").iterdir()} - {
        "README.md",
        "generation_config.json",
    }
    assert [it.startswith("adapter_") for it in left] == [merges_first] * 2


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_on_one_of_two_tied_weights_unties_them(tmp_path):
    base = published(tmp_path, tie_word_embeddings=True)
    model = trained(peft.get_peft_model(base, Lora(target_modules=["lm_head"])))
    export_pretrained(saved(tmp_path, shardkeep.Trainable(model)), tmp_path / "hub", merge=True)
    merged = zoo.kind(LLAMA).from_pretrained(tmp_path / "hub")
    assert not merged.config.tie_word_embeddings
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits)


def test_plain_lora_is_merged_without_holding_a_weight_whole(tmp_path, monkeypatch):
    model = trained(peft.get_peft_model(published(tmp_path), Lora()))
    monkeypatch.delattr(view_expressions.Reader, "computed")
    export_pretrained({"model": model}, tmp_path / "hub", model, merge=True, dtype="bfloat16")
    merged = zoo.kind(LLAMA).from_pretrained(tmp_path / "hub")
    expected = model.merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(merged.state_dict(), expected)


def test_a_merge_that_would_be_wrong_is_refused(tmp_path):
    base = published(tmp_path)
    with pytest.raises(UsageError, match="no adapter"):
        export_pretrained({"model": base}, tmp_path / "hub", merge=True)
    prompt = peft.get_peft_model(copy.deepcopy(base), ADAPTERS["prompt"])
    with pytest.raises(UnsupportedStateError, match="PROMPT_TUNING"):
        export_pretrained({"model": prompt}, tmp_path / "hub", merge=True)

    model = peft.get_peft_model(base, Lora())
    run = saved(tmp_path, shardkeep.Trainable(model))
    (tmp_path / "base").rename(tmp_path / "moved")
    zoo.tiny(LLAMA).save_pretrained(tmp_path / "base")
    with pytest.raises(StateMismatchError, match="is not the base model"):
        export_pretrained(run, tmp_path / "hub", merge=True)
    assert not (tmp_path / "hub").exists()
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "moved")
    export_pretrained(run, tmp_path / "hub", model, merge=True)
    zoo.assert_equal_folders(tmp_path / "hub", tmp_path / "moved")


def test_all_ranks_export_a_sharded_model_together(ranks, tmp_path):
    zoo.tiny(LLAMA, vocab_size=200_000, tie_word_embeddings=False).save_pretrained(
        tmp_path / "base"
    )

    def publish(rank):
        model = zoo.sharded(zoo.kind(LLAMA).from_pretrained(tmp_path / "base"))
        with shardkeep.Checkpointer(tmp_path / "run") as checkpointer:
            for step in (1, 2):
                checkpoint = checkpointer.save(step, {"model": model}).result()
                export_pretrained(checkpoint, tmp_path / "hub", collective=True)

    ranks.run(2, publish)
    assert len(list((tmp_path / "hub").glob("model-*-of-00002.safetensors"))) == 2
    ours, stock = (zoo.kind(LLAMA).from_pretrained(tmp_path / it) for it in ("hub", "base"))
    zoo.assert_equal_models(ours, stock)


def test_a_merge_does_not_replace_its_own_base(tmp_path):
    export_pretrained(saved(tmp_path / "first", zoo.tiny(LLAMA)), tmp_path / "base")
    model = peft.get_peft_model(zoo.kind(LLAMA).from_pretrained(tmp_path / "base"), Lora(r=2))
    with pytest.raises(shardkeep.UsageError, match="is the base model"):
        export_pretrained(
            saved(tmp_path, shardkeep.Trainable(model)), tmp_path / "base", merge=True
        )


def test_a_classifier_with_a_new_head_is_merged(tmp_path):
    published(tmp_path)
    kind = transformers.AutoModelForSequenceClassification
    base = kind.from_pretrained(tmp_path / "base", pad_token_id=0)
    model = trained(peft.get_peft_model(base, Lora(r=2, task_type="SEQ_CLS")))
    export_pretrained(saved(tmp_path, shardkeep.Trainable(model)), tmp_path / "ours", merge=True)
    merged = kind.from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("encoder", ["MLP", "LSTM"])
def test_a_prompt_encoder_needs_no_model(tmp_path, encoder):
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=2,
        encoder_hidden_size=8,
        encoder_reparameterization_type=encoder,
        encoder_dropout=0.3,
    )
    model = trained(peft.get_peft_model(published(tmp_path), config))
    shardkeep.export(saved(tmp_path, model), f"{tmp_path}/ours/", only="model")
    model.save_pretrained(tmp_path / "stock")
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "stock", 1e-6)


def test_keys_that_are_kept_from_the_libraries_are_still_written(tmp_path):
    model = zoo.tiny(LLAMA, my_kernel="rbf", use_kernels=False)
    export_pretrained(saved(tmp_path, model), tmp_path / "ours")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "ours")
    assert (config.my_kernel, config.use_kernels) == ("rbf", False)

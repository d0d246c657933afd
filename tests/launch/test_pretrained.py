"""`load_pretrained` and `export_pretrained` in one process: adapters, options and bad input."""

import copy
import json
import shutil

import pytest
import torch
from torch import nn

import shardkeep
from harness import needs
from shardkeep import (
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    StateMismatchError,
    StorageError,
    UnsupportedStateError,
    UsageError,
)
from shardkeep.launch._core import model_folder
from shardkeep.offline import sharded_folder
from shardkeep.shard_io.storage.base import StoragePath
from tests.support import architectures as zoo

transformers, peft = needs.module("transformers"), needs.module("peft")

from shardkeep.launch.huggingface import (  # noqa: E402
    export_pretrained,
    initialising,
    load_pretrained,
)

pytestmark = [pytest.mark.slow, pytest.mark.host]
LLAMA = "LlamaForCausalLM"


@pytest.fixture
def llama(tmp_path):
    """A model whose `save_pretrained` is in `source`, and whose checkpoint is in `run`."""
    model = zoo.tiny(LLAMA)
    model.generation_config.eos_token_id = [2, 5]
    model.save_pretrained(tmp_path / "source")
    shardkeep.save({"model": model}, tmp_path / "run")
    return model


def stock(folder, name=LLAMA, **options):
    return zoo.kind(name).from_pretrained(folder, **options)


@pytest.mark.parametrize(
    "form", ["files", "pickle", "one file", "url", "root", "checkpoint", "beside checkpoints"]
)
def test_every_form_of_source_loads(llama, tmp_path, form):
    source = tmp_path / "other"
    if form == "files":
        llama.save_pretrained(source, max_shard_size="9KB")
    elif form == "pickle":
        llama.config.save_pretrained(source)
        torch.save(llama.state_dict(), source / "pytorch_model.bin")
    elif form == "beside checkpoints":
        shardkeep.save({"model": zoo.tiny(LLAMA)}, source)
        export_pretrained(tmp_path / "run", source, llama)
    elif form == "url":
        export_pretrained(tmp_path / "run", source := f"memory://{tmp_path.name}", llama)
    else:
        source = {
            "one file": tmp_path / "source/model.safetensors",
            "root": tmp_path / "run",
            "checkpoint": shardkeep.checkpoints(tmp_path / "run")[0],
        }[form]
    load_pretrained(source, model := zoo.on_meta(LLAMA, tmp_path / "source"))
    zoo.assert_equal_models(model, llama)


def test_a_model_with_memory_is_filled_in_place_in_its_own_dtype_and_tied_again(tmp_path):
    name = "Qwen3ForCausalLM"
    zoo.tiny(name).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.fill_(torch.nan)
    address = model.model.norm.weight.data_ptr()
    load_pretrained(tmp_path, model)
    zoo.assert_equal_models(model, stock(tmp_path, name, dtype=torch.bfloat16))
    assert model.model.norm.weight.data_ptr() == address
    assert model.training


@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "T5ForConditionalGeneration"])
def test_weights_that_differ_are_not_tied_in_either_direction(tmp_path, name):
    model = zoo.tiny(name)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(tmp_path / "source")
    load_pretrained(tmp_path / "source", ours := zoo.on_meta(name, tmp_path / "source"))
    zoo.assert_equal_models(ours, stock(tmp_path / "source", name))
    tied = zoo.on_meta(name, tmp_path / "source")
    export_pretrained({"model": model}, tmp_path / "ours", tied)
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "source")


def test_a_tie_that_the_source_or_the_model_has_lost_is_exported_as_one(tmp_path):
    name = "Qwen3ForCausalLM"
    (model := zoo.tiny(name)).save_pretrained(tmp_path / "source")
    untied = zoo.on_meta(name, tmp_path / "source").to_empty(device="cpu")
    for source in ({k: v.clone() for k, v in model.state_dict().items()}, tmp_path / "source"):
        export_pretrained(source, tmp_path / "ours", untied, only=None)
        zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "source")


def test_the_callers_inference_mode_and_default_device_do_not_matter(llama, tmp_path):
    model = zoo.on_meta(LLAMA, tmp_path / "source")
    with torch.inference_mode(), torch.device("meta"):
        load_pretrained(tmp_path / "source", model)
        export_pretrained(tmp_path / "run", tmp_path / "ours", model)
    zoo.assert_equal_models(model, llama)
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "source")
    assert not any(it.is_inference() for it in model.parameters())


def test_a_model_with_new_adapters_on_its_experts_computes_what_the_source_does(tmp_path):
    name, tokens = "Qwen3MoeForCausalLM", torch.arange(5)[None]
    (source := zoo.tiny(name, moe_intermediate_size=8)).save_pretrained(tmp_path)
    config = peft.LoraConfig(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    load_pretrained(tmp_path, model := peft.get_peft_model(zoo.on_meta(name, tmp_path), config))
    torch.testing.assert_close(model(tokens).logits, source(tokens).logits)
    assert all(it.any() for key, it in model.named_parameters() if "lora_A" in key)


def test_a_base_model_takes_its_part_and_says_what_it_left(llama, tmp_path):
    with pytest.warns(CheckpointWarning, match="has lm_head.weight, which the model lacks"):
        load_pretrained(
            tmp_path / "source", model := zoo.on_meta("LlamaModel", tmp_path / "source")
        )
    zoo.assert_equal_models(model, llama.model)


def test_a_head_of_another_size_is_new_also_when_made_in_batches(tmp_path, monkeypatch):
    name = "ViTForImageClassification"
    (source := zoo.tiny(name)).save_pretrained(tmp_path)
    monkeypatch.setattr(initialising, "BATCH_BYTES", 1)
    with pytest.warns(CheckpointWarning, match="classifier.weight in another shape"):
        load_pretrained(tmp_path, model := zoo.on_meta(name, tmp_path, num_labels=50))
    zoo.assert_equal_models(model.vit, source.vit)
    assert model.classifier.weight.std().item() == pytest.approx(0.02, rel=0.2)
    assert not model.classifier.bias.any()


def test_a_tensor_that_nothing_initialises_is_an_error_on_meta_and_otherwise_a_warning(
    llama, tmp_path
):
    model = zoo.on_meta(LLAMA, tmp_path / "source")
    model.model.register_buffer("mask", torch.ones(3, dtype=torch.bool, device="meta"), False)
    with pytest.raises(UnsupportedStateError, match=r"Nothing gives a value to model\.mask"):
        load_pretrained(tmp_path / "source", model)
    assert all(it.is_meta for it in model.parameters())
    model.model.mask = torch.tensor([True, False, True])
    with pytest.warns(CheckpointWarning, match=r"model\.mask\. That was left as it is"):
        load_pretrained(tmp_path / "source", model)
    assert model.model.mask.tolist() == [True, False, True]


def test_the_generation_config_is_the_sources_unless_the_program_has_set_one(llama, tmp_path):
    plain, own = (zoo.on_meta(LLAMA, tmp_path / "source") for _ in range(2))
    own.generation_config.max_new_tokens = 7
    for model in (plain, own):
        load_pretrained(tmp_path / "source", model)
    assert plain.generation_config == stock(tmp_path / "source").generation_config
    assert plain.generation_config.eos_token_id == [2, 5]
    assert own.generation_config.max_new_tokens == 7


def test_a_source_that_cannot_be_loaded_is_named_and_changes_nothing(llama, tmp_path):
    source, model = tmp_path / "source", zoo.on_meta(LLAMA, tmp_path / "source")

    def refused(kind, text, source=source, model=model):
        with pytest.raises(kind, match=text):
            load_pretrained(source, model)

    refused(CheckpointNotFoundError, "does not exist", tmp_path / "absent")
    refused(UsageError, "Expected a model's name", None)
    refused(UsageError, "not Linear", model=nn.Linear(1, 1))
    refused(UsageError, "not dict", model={})
    zoo.tiny("GPT2LMHeadModel").save_pretrained(tmp_path / "gpt2")
    refused(StateMismatchError, "has none of the weights", tmp_path / "gpt2")
    peft.get_peft_model(llama, peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    refused(CheckpointNotFoundError, "If it is a PEFT adapter", tmp_path / "adapter")
    dora = peft.get_peft_model(stock(source), peft.LoraConfig(use_dora=True))
    refused(UnsupportedStateError, "add the adapter afterwards", model=dora)
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    refused(CorruptCheckpointError, "truncated")
    (source / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    refused(UnsupportedStateError, "quantized")
    (source / "config.json").write_text('{"transformers_weights": "../gpt2/model.safetensors"}')
    refused(CorruptCheckpointError, "outside its folder")
    (source / "config.json").write_text("{")
    refused(CorruptCheckpointError, "config.json is damaged")
    assert all(it.is_meta for it in model.parameters())


def test_a_missing_expert_is_an_error(tmp_path):
    name = "MixtralForCausalLM"
    zoo.tiny(name).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    for lost in ("0.block_sparse_moe.experts.3.w1", "0.block_sparse_moe.experts.3."):
        shardkeep.export(
            {k: v for k, v in shardkeep.load(file).items() if lost not in k}, file, overwrite=True
        )
        with pytest.raises(StateMismatchError, match=r"layers\.0\.mlp\.experts"):
            load_pretrained(tmp_path, zoo.on_meta(name, tmp_path))


@pytest.mark.parametrize("name", ["LlavaForConditionalGeneration", "T5ForConditionalGeneration"])
def test_a_cast_export_is_what_stock_saves_in_that_dtype(tmp_path, name):
    zoo.tiny(name).save_pretrained(tmp_path / "source")
    stock(tmp_path / "source", name, dtype=torch.float16).save_pretrained(tmp_path / "stock")
    model = stock(tmp_path / "source", name)
    config = model.config.to_json_string()
    export_pretrained({"model": model}, tmp_path / "ours", model, dtype="fp16")
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "stock")
    assert model.config.to_json_string() == config


def test_a_step_or_a_checkpoint_is_exported_and_a_destructive_cast_warns(llama, tmp_path):
    with shardkeep.Checkpointer(
        tmp_path / "steps", keep_last=2, keep_best=("loss", "min", 1)
    ) as checkpointer:
        first = checkpointer.save(1, {"net": llama}, metrics={"loss": 1}).result()
        llama.lm_head.weight.data[0, 0] = 1e6
        checkpointer.save(2, {"net": llama}, metrics={"loss": 2})
    export_pretrained(first, tmp_path / "a", llama, only="net")
    export_pretrained(tmp_path / "steps", tmp_path / "b", llama, step=1, only="net")
    export_pretrained(tmp_path / "steps", tmp_path / "c", llama, step="best", only="net")
    for folder in "abc":
        zoo.assert_equal_folders(tmp_path / folder, tmp_path / "source")
    with pytest.warns(CheckpointWarning, match=r"net/lm_head.weight \(1 too large\)"):
        export_pretrained(tmp_path / "steps", tmp_path / "c", llama, only="net", dtype="float16")


def test_an_export_replaces_older_weights_of_either_form(llama, tmp_path, monkeypatch):
    folder = tmp_path / "hub"
    zoo.tiny(LLAMA).save_pretrained(folder)
    with monkeypatch.context() as patch:
        patch.setattr(model_folder, "SINGLE_BYTES", 20_000)
        patch.setattr(sharded_folder, "FILE_BYTES", 20_000)
        export_pretrained(tmp_path / "run", folder, llama, overwrite=True)
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    zoo.assert_equal_models(stock(folder), llama)
    export_pretrained(tmp_path / "run", folder, llama)
    zoo.assert_equal_folders(folder, tmp_path / "source")


@pytest.mark.parametrize("case", ["model", "adapter", "under an adapter", "source", "read-only"])
def test_an_export_destroys_nothing_without_overwrite(llama, tmp_path, case):
    folder, source, model, only = tmp_path / "hub", None, llama, "model"
    if case in ("source", "read-only"):
        export_pretrained(tmp_path / "run", folder, llama)
    if "adapter" in case:
        model = peft.get_peft_model(zoo.tiny(LLAMA), peft.LoraConfig(r=2))
    if case == "source":
        source, only = folder, None
    elif case == "read-only":
        (folder / "config.json").chmod(0o444)
    else:
        (model if case == "adapter" else llama).save_pretrained(folder)
    before = {it.name: (it.stat().st_ino, it.read_bytes()) for it in folder.iterdir()}
    arguments = (source or {"model": model}, folder, model)
    with pytest.raises(UsageError, match="overwrite=True"):
        export_pretrained(*arguments, only=only)
    assert {it.name: (it.stat().st_ino, it.read_bytes()) for it in folder.iterdir()} == before
    export_pretrained(*arguments, only=only, overwrite=True)
    assert {it.name: (it.stat().st_ino, it.read_bytes()) for it in folder.iterdir()} != before


def test_a_failed_export_leaves_the_older_model_or_no_config(llama, tmp_path, monkeypatch):
    folder = tmp_path / "hub"
    zoo.tiny(LLAMA, rms_norm_eps=0.5).save_pretrained(folder)
    shutil.copytree(folder, tmp_path / "older")
    shutil.copytree(tmp_path / "run", tmp_path / "damaged")
    (shard,) = (tmp_path / "damaged").rglob("*.shard")
    shard.write_bytes(bytes(it ^ (at == 5000) for at, it in enumerate(shard.read_bytes())))
    with pytest.raises(CorruptCheckpointError):
        export_pretrained(tmp_path / "damaged", folder, llama, overwrite=True)
    zoo.assert_equal_folders(folder, tmp_path / "older")

    def fail(place, data):
        raise StorageError("The disk is full.")

    monkeypatch.setattr(StoragePath, "write", fail)
    with pytest.raises(StorageError):
        export_pretrained(tmp_path / "run", folder, llama, overwrite=True)
    assert not (folder / "config.json").exists()


def test_no_folder_is_written_that_would_open_with_random_weights(llama, tmp_path):
    def refused(kind, text, source, model, folder="hub", **options):
        with pytest.raises(kind, match=text):
            export_pretrained(source, tmp_path / folder, model, **options)
        assert not (tmp_path / "hub").exists()

    run, source = tmp_path / "bare", tmp_path / "source"
    shardkeep.save({"model": llama.state_dict()}, run)
    refused(UnsupportedStateError, "stores no config", run, None)
    deeper = zoo.on_meta(LLAMA, source, num_hidden_layers=3)
    refused(StateMismatchError, r"lacks model\.layers\.2\.", run, deeper)
    refused(StateMismatchError, "has shape", run, zoo.on_meta(LLAMA, source, vocab_size=70))
    refused(StateMismatchError, r"It has model\.model\.", run, llama, only=None)
    refused(UsageError, "There is no net", run, llama, only="net")
    refused(UsageError, "is a file", run, llama, folder="source/config.json")
    refused(UsageError, "floating dtype", run, llama, dtype=torch.int8)
    adapted = peft.get_peft_model(stock(source), peft.LoraConfig())
    refused(StateMismatchError, "lacks .*lora_A", run, adapted)
    refused(StateMismatchError, "with its adapters", {"model": adapted}, llama)
    llama.model.norm.requires_grad_(False)
    refused(StateMismatchError, r"lacks model\.norm", {"model": shardkeep.Trainable(llama)}, llama)
    shutil.rmtree(run)
    refused(CheckpointNotFoundError, "bare", run, llama)


def test_an_export_says_what_the_model_has_no_place_for(llama, tmp_path):
    shallow = zoo.on_meta(LLAMA, tmp_path / "source", num_hidden_layers=1)
    with pytest.warns(CheckpointWarning, match=r"has model\.layers\.1\..* left out"):
        export_pretrained({"model": llama.state_dict()}, tmp_path / "hub", shallow)


def test_a_torch_file_with_a_wrappers_names_is_exported_without_them(llama, tmp_path):
    torch.save(nn.DataParallel(torch.compile(llama)).state_dict(), tmp_path / "old.pt")
    export_pretrained(tmp_path / "old.pt", tmp_path / "hub", nn.DataParallel(llama), only=None)
    zoo.assert_equal_folders(tmp_path / "hub", tmp_path / "source")


CAUSAL = {"task_type": "CAUSAL_LM"}
ADAPTERS = {
    "lora": peft.LoraConfig(),
    "dora": peft.LoraConfig(use_dora=True, **CAUSAL),
    "with a module": peft.LoraConfig(modules_to_save=["lm_head"], **CAUSAL),
    "with tokens": peft.LoraConfig(trainable_token_indices=[3, 4], **CAUSAL),
    "ia3": peft.IA3Config(**CAUSAL),
    "prompt": peft.PromptTuningConfig(num_virtual_tokens=3, **CAUSAL),
    "encoded prefix": peft.PrefixTuningConfig(
        num_virtual_tokens=3, prefix_projection=True, encoder_hidden_size=5, **CAUSAL
    ),
}


def adapted(folder, config):
    model = peft.get_peft_model(stock(folder), copy.deepcopy(config))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.rand_like(parameter) * parameter.requires_grad)
    return model


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_what_peft_saves(llama, tmp_path, kind):
    model = adapted(tmp_path / "source", ADAPTERS[kind])
    shardkeep.save({"model": shardkeep.Trainable(model)}, tmp_path / "trained")
    model.save_pretrained(tmp_path / "stock")
    base = stock(tmp_path / "source").to("meta")
    with torch.device("meta"):
        hollow = peft.get_peft_model(base, copy.deepcopy(ADAPTERS[kind]))
    export_pretrained(tmp_path / "trained", tmp_path / "ours", hollow)
    # An encoded prefix is the output of a network, which may round differently.
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "stock", 1e-5 * ("encoded" in kind))
    assert not hollow.active_peft_config.inference_mode


def test_further_adapters_get_folders_and_what_was_not_saved_is_named(llama, tmp_path):
    model = adapted(tmp_path / "source", peft.LoraConfig(target_modules=["embed_tokens"]))
    model.add_adapter("second", peft.LoraConfig())
    model.save_pretrained(tmp_path / "stock")
    export_pretrained({"model": model}, tmp_path / "ours", model)
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "stock")

    model.set_adapter("default")
    (tmp_path / "part").mkdir()
    (card := tmp_path / "part/README.md").write_text("Mine")
    with pytest.warns(CheckpointWarning) as given:
        export_pretrained({"model": shardkeep.Trainable(model)}, tmp_path / "part", model)
    said = " ".join(str(it.message) for it in given)
    assert "embed_tokens.base_layer.weight" in said and "the adapter 'second'" in said
    assert card.read_text() == "Mine"
    opened = peft.PeftModel.from_pretrained(stock(tmp_path / "source"), tmp_path / "part")
    tokens = torch.arange(8)[None]
    assert torch.equal(opened(tokens).logits, model(tokens).logits)


def test_what_was_trained_and_is_not_in_the_adapter_is_named(llama, tmp_path):
    model = adapted(tmp_path / "source", peft.LoraConfig())
    fewer = adapted(tmp_path / "source", peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.warns(CheckpointWarning, match=r"v_proj\.lora_A.* the model lacks"):
        export_pretrained({"model": model.state_dict()}, tmp_path / "a", fewer)
    model.get_base_model().model.norm.requires_grad_(True)
    with pytest.warns(CheckpointWarning, match=r"also trains base_model\.model\.model\.norm"):
        export_pretrained({"model": shardkeep.Trainable(model)}, tmp_path / "b", model)


def test_an_adapter_that_transformers_added_is_what_it_saves(llama, tmp_path):
    model = stock(tmp_path / "source")
    model.add_adapter(peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "stock")
    export_pretrained({"model": shardkeep.Trainable(model)}, tmp_path / "ours", model)
    zoo.assert_equal_folders(tmp_path / "ours", tmp_path / "stock")
    assert json.loads((tmp_path / "ours/adapter_config.json").read_text())["peft_type"] == "LORA"


def test_an_unreachable_hub_is_not_taken_for_a_missing_file(llama, tmp_path, monkeypatch):
    hub = needs.module("huggingface_hub")

    def from_the_cache(name, file, revision):
        if not (path := tmp_path / "source" / file).exists():
            raise hub.errors.LocalEntryNotFoundError("No connection.")
        return path

    (tmp_path / "source/generation_config.json").unlink()
    model = zoo.on_meta(LLAMA, tmp_path / "source")
    monkeypatch.setattr(hub, "hf_hub_download", from_the_cache)
    monkeypatch.setattr(hub, "is_offline_mode", lambda: False)
    with pytest.raises(shardkeep.StorageError, match=r"generation_config.*HF_HUB_OFFLINE=1"):
        load_pretrained("someone/llama", model)
    monkeypatch.setattr(hub, "is_offline_mode", lambda: True)
    load_pretrained("someone/llama", model)
    assert torch.equal(model.lm_head.weight, llama.lm_head.weight)

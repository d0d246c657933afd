"""A plain export warns of names that `from_pretrained` would answer with random weights."""

import pytest
import torch

import shardkeep


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"module.head.weight": torch.ones(1)}, "a wrapper's"),
        ({"layers.0._orig_mod.weight": torch.ones(1)}, "a wrapper's"),
        ({"base_model.model.head.weight": torch.ones(1)}, "an adapter's"),
        ({"query.lora_A.default.weight": torch.ones(1)}, "an adapter's"),
        ({"model": {"head.weight": torch.ones(1)}}, "a state's entry"),
    ],
)
def test_only_a_name_that_transformers_looks_for_gets_the_warning(tmp_path, state, cause):
    torch.save(state, tmp_path / "old.pt")
    (tmp_path / "there").mkdir()
    for name in ("new/", "there", "model.safetensors", "pytorch_model.bin"):
        with pytest.warns(shardkeep.CheckpointWarning, match=f"{cause}.*export_pretrained"):
            shardkeep.export(tmp_path / "old.pt", f"{tmp_path}/{name}")
    for name in ("other.safetensors", "other.pt"):
        shardkeep.export(tmp_path / "old.pt", tmp_path / name)


def test_a_submodule_that_is_called_module_is_no_wrapper(tmp_path):
    shardkeep.export({"encoder.module.weight": torch.ones(1)}, f"{tmp_path}/")
    assert list(shardkeep.load(tmp_path)) == ["encoder.module.weight"]

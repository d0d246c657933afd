"""A private name that torch has dropped is an error, and never a silently different result."""

import importlib
import types

import pytest
import torch
import torch.distributed.fsdp

from shardkeep.common import torch_private


@pytest.mark.skipif(torch.__version__ < "2.10", reason="these releases have no `shard_order`")
def test_a_dtensor_spec_without_its_shard_order_is_an_error():
    with pytest.raises(AttributeError, match="shard_order"):
        torch_private.shards_in_mesh_order(types.SimpleNamespace())


def test_fsdp_without_its_table_of_modules_is_an_error(monkeypatch):
    monkeypatch.delattr("torch.distributed._composable_state._module_state_mapping")
    with pytest.raises(ImportError, match="_module_state_mapping"):
        torch_private.unsharded_copies()


def test_a_class_that_has_left_its_module_is_an_error(monkeypatch):
    module = importlib.import_module("torch.distributed._shard.sharded_tensor")
    assert not torch_private.is_sharded_tensor(torch.ones(1))
    monkeypatch.delattr(module, "ShardedTensor")
    with pytest.raises(AttributeError, match="ShardedTensor"):
        torch_private.is_sharded_tensor(torch.ones(1))

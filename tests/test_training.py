"""Whole training runs, stopped and resumed."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardkeep
from examples.gpt import GPT, loss_on_a_batch, text
from harness import needs
from harness.ranks import Group

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[1]


def whole(tree):
    """Gathered by torch itself, and copied."""
    if isinstance(tree, dict):
        return {key: whole(value) for key, value in tree.items()}
    return (tree.full_tensor() if isinstance(tree, DTensor) else tree).detach().clone()


def shard(blocks, model):
    mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)


@pytest.mark.parametrize("layout", ["fsdp2", "ddp"])
def test_a_run_resumed_twice_in_fresh_processes_is_bit_identical(tmp_path, layout):
    def train(rank, root, until):
        torch.manual_seed(0)
        model = GPT(width=32, dropout=0.2)
        if layout == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            shard(model.blocks, model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
        torch.manual_seed(1 + rank)
        state = {"model": model, "opt": optimizer, "scheduler": scheduler, "rng": shardkeep.RNG()}
        data, losses = text(), []
        with shardkeep.Checkpointer(root) if root else contextlib.nullcontext() as checkpointer:
            resumed = root and checkpointer.resume(state)
            for step in range(resumed.step + 1 if resumed else 1, until + 1):
                loss = loss_on_a_batch(model, data)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                losses.append(loss.item())
                if root and step % 3 == 0:
                    checkpointer.save(step, state)
        return losses, whole(model.state_dict())

    def in_fresh_processes(root, until):
        with Group(2) as group:
            return group.run(train, root, until)

    straight = in_fresh_processes(None, 9)
    lives = [in_fresh_processes(tmp_path, until) for until in (3, 6, 9)]
    for rank, (losses, weights) in enumerate(straight):
        assert [loss for life in lives for loss in life[rank][0]] == losses
        torch.testing.assert_close(lives[-1][rank][1], weights, rtol=0, atol=0)


def test_distilgpt2_resumes_exactly_at_other_sizes_and_exports_the_same_logits(tmp_path):
    name = "distilbert/distilgpt2"
    transformers = needs.module("transformers")
    needs.hub_file(name, "model.safetensors")
    folder = str(Path(needs.hub_file(name, "config.json")).parent)
    tokens = torch.arange(1000, 1012)[None]

    def build(pretrained):
        from transformers import GPT2Config, GPT2LMHeadModel

        if pretrained:
            model = GPT2LMHeadModel.from_pretrained(folder)
        else:
            model = GPT2LMHeadModel(GPT2Config.from_pretrained(folder))
        shard(model.transformer.h, model)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-4)}

    def digests(state):
        import hashlib

        moments = state["optimizer"].state_dict()["state"]
        tensors = [*state["model"].state_dict().values()]
        tensors += [entry[key] for _, entry in sorted(moments.items()) for key in sorted(entry)]
        return [hashlib.sha1(whole(tensor).numpy()).hexdigest() for tensor in tensors]

    def train(rank):
        state = build(pretrained=True)
        for step in range(3):
            batch = tokens + 100 * rank + step
            state["model"](batch, labels=batch).loss.backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
        with shardkeep.Checkpointer(tmp_path / "run") as checkpointer:
            checkpointer.save(3, state)
        with torch.no_grad():
            return digests(state), state["model"].eval()(tokens).logits

    def resume(rank):
        state = build(pretrained=False)
        with shardkeep.Checkpointer(tmp_path / "run") as checkpointer:
            assert checkpointer.resume(state).step == 3
        return digests(state)

    def logits_of_export(rank):
        from transformers import GPT2Config, GPT2LMHeadModel

        exported = torch.load(tmp_path / "gpt2.pt", weights_only=True, mmap=True)
        model = GPT2LMHeadModel(GPT2Config.from_pretrained(folder)).eval()
        model.load_state_dict(exported["model"])
        torch.optim.AdamW(model.parameters()).load_state_dict(exported["optimizer"])
        weights = exported["model"]
        assert weights["lm_head.weight"].data_ptr() == weights["transformer.wte.weight"].data_ptr()
        with torch.no_grad():
            return model(tokens).logits

    with Group(2) as group:
        expected, logits = group.run(train)[0]
    assert len(expected) == 77 + 3 * 76, transformers.__version__
    with Group(3) as group:
        assert group.run(resume)[0] == expected
    shardkeep.export(tmp_path / "run", tmp_path / "gpt2.pt")
    with Group(1) as group:
        assert group.run(resume)[0] == expected
        assert torch.equal(group.run(logits_of_export)[0], logits)


def test_the_demo_survives_a_lost_node_and_generates_text_without_shardkeep():
    command = [sys.executable, REPOSITORY / "examples/demo.py"]
    demo = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert demo.returncode == 0, demo.stdout
    before, after = demo.stdout.split("== Resume on 3 ranks")
    told = re.search(r"Killed while saving step (\d+). Step (\d+) was the last ack", before)
    killed, acknowledged = map(int, told.groups())
    assert acknowledged == killed - 1
    assert f"Restored step {acknowledged} " in after and "may be lost" not in after
    assert f"Committed step {acknowledged + 30} " in after
    assert "The return statement" in after
    assert "(shardkeep was imported: False)" in after

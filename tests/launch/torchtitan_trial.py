"""The example manager in torchtitan 0.3.0's own Trainer, on CPUs. CI does not run this.

    torchrun --nproc-per-node 4 -m tests.launch.torchtitan_trial FOLDER --tp 2

One run never stops. Another saves with torchtitan's manager, goes on with Shardkeep's, stops
again, and resumes. Both must end with the same bits. It has passed on 2 ranks, and on 4 with
`--tp 2` or `--pp 2`. It needs datasets, tokenizers, and `PYTHONPATH=titan` after:

    pip install --no-deps --target titan torchtitan==0.3.0 torch_checkpointing spmd_types==0.2.3 \\
        triton tyro docstring_parser typeguard einops tensorboard absl-py
"""

import argparse
import json
import pickle
import random
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import schedules

import shardkeep
from harness.torchrun import REPOSITORY

STEPS = 9


def allow_cpus():
    """None of this touches checkpoints. It must come before torchtitan's other imports."""
    from torchtitan.tools import utils

    utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
    utils.device_module = device = mock.Mock()
    device.get_device_name.return_value = "cpu"
    device.get_device_properties.return_value = SimpleNamespace(total_memory=1 << 30)
    device.memory_stats.return_value = {}

    from torchtitan.distributed import utils as distributed
    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention

    distributed.set_pg_timeouts = lambda **_: None
    llama3.get_attention_config = lambda _: ScaledDotProductAttention.Config()

    set_factor = FSDPModule.set_gradient_divide_factor

    def with_plain_sums(module, factor):  # gloo has no sum that multiplies first.
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = with_plain_sums

    def step(schedule, *, arg_mbs, kwarg_mbs, target_mbs, losses, loss_kwargs, return_outputs):
        """torchtitan passes microbatches, which the `step` of torch 2.13 does not take."""
        for stage in getattr(schedule, "_stages", None) or [schedule._stage]:
            stage.has_backward = schedule._has_backward
            stage.clear_runtime_states()
        given = arg_mbs, kwarg_mbs, target_mbs, losses, return_outputs
        schedule._step_microbatches(*given, loss_kwargs=loss_kwargs)

    schedules.PipelineScheduleSingle.step = schedules.PipelineScheduleMulti.step = step


def write_corpus(folder):
    """Made-up text for torchtitan's own loader, and a tokenizer for it."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words, draw = [f"w{number}" for number in range(500)], random.Random(0)
    (folder / "text").mkdir(parents=True)
    lines = (json.dumps({"text": " ".join(draw.choices(words, k=45))}) for _ in range(400))
    (folder / "text/train.jsonl").write_text("\n".join(lines))
    numbers = {word: number for number, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = Tokenizer(models.WordLevel(numbers, unk_token="<s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))


def train(args, name, manager, until):
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    config = llama3_debugmodel()
    config.dump_folder, config.hf_assets_path = str(args.folder / name), str(args.folder)
    config.dataloader.dataset_path = str(args.folder / "text")
    config.debug.seed, config.activation_checkpoint = 0, None
    training, parallelism = config.training, config.parallelism
    training.steps, training.seq_len, training.local_batch_size = STEPS, 32, 4
    training.disable_cuda_graphs, training.mixed_precision_param = True, "float32"
    parallelism.spmd_backend = "partial_dtensor"
    parallelism.tensor_parallel_degree, parallelism.pipeline_parallel_degree = args.tp, args.pp
    config.checkpoint = manager.Config(enable=True, interval=3, last_save_model_only=False)

    trainer = config.build()
    steps, train_step = [], trainer.train_step
    trainer.train_step = lambda data: (steps.append(trainer.step), train_step(data))
    trainer.should_continue_training = lambda: trainer.step < until
    trainer.train()
    trainer.close()
    return steps, trainer


def assert_same(ours, stock):
    def tensors(trainer):
        optimizers = [it.state_dict()["state"] for it in trainer.optimizers]
        found = [it for part in trainer.model_parts for it in part.parameters()]
        found += [it for state in optimizers for one in state.values() for it in one.values()]
        return [it.to_local() if hasattr(it, "to_local") else it for it in found]

    def rest(trainer):
        loader = pickle.loads(trainer.dataloader.state_dict()[trainer.dataloader._rank_id])
        return trainer.state_dict(), trainer.lr_schedulers.get_metrics(), loader["dataset_state"]

    torch.testing.assert_close(tensors(ours), tensors(stock), rtol=0, atol=0)
    assert rest(ours) == rest(stock)
    return len(tensors(ours))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    args = parser.parse_args()
    allow_cpus()
    from torchtitan.components.checkpointer import CheckpointManager

    ours = runpy.run_path(str(REPOSITORY / "examples/torchtitan_manager.py"))["ShardkeepManager"]
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        write_corpus(args.folder)
    dist.barrier()

    _, straight = train(args, "straight", CheckpointManager, STEPS)
    assert train(args, "moved", CheckpointManager, 4)[0] == [1, 2, 3, 4]
    assert train(args, "moved", ours, 7)[0] == [4, 5, 6, 7]
    steps, resumed = train(args, "moved", ours, STEPS)
    assert steps == [7, 8, 9]
    count = assert_same(resumed, straight)
    dist.barrier()
    if dist.get_rank() == 0:
        saved = shardkeep.load(args.folder / "moved/checkpoint/shardkeep", only="model")
        stock = shardkeep.load(args.folder / f"straight/checkpoint/step-{STEPS}", only=list(saved))
        torch.testing.assert_close(dict(saved), dict(stock), rtol=0, atol=0)
    print(f"Rank {dist.get_rank()}: {count} tensors and the progress are equal.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

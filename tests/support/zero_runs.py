"""Real DeepSpeed runs. Under torchrun, `-m tests.support.zero_runs FOLDER` makes them.

Each is saved after `SAVED` steps in `CASE/`, and after `LAST` steps in `CASE-last/`. Beside each
root is what DeepSpeed's own converter gives for it.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import shardkeep
from harness import other_tools
from tests.support import faults, layouts

SAVED, LAST = 3, 6
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 4}}
CASES = {
    "1": ({"stage": 1}, {}),
    "2": ({"stage": 2, "round_robin_gradients": True}, {}),
    "3": ({"stage": 3, "sub_group_size": 40, "stage3_param_persistence_threshold": 8}, {}),
    "1-bf16": ({"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "2-bf16": ({"stage": 2, "parameter_alignment": True}, BF16),
    "3-bf16": ({"stage": 3}, BF16),
    "2-fp16": ({"stage": 2}, FP16),
    "3-fp16": ({"stage": 3}, FP16),
    "3-without-frozen": ({"stage": 3}, {}),
    "2-elastic": ({"stage": 2, "elastic_checkpoint": True}, {}),
    "2-fused": ({"stage": 2}, {"optimizer": {"type": "Adam"}}),
    "0": ({"stage": 0}, {}),
}


class Model(nn.Module):
    """Odd sizes, a tie, a frozen layer, buffers, a scalar, and a layer that is listed twice."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.embedding = nn.Embedding(23, 7)
        self.convolution = nn.Conv1d(7, 7, 3, padding=1)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.twice = nn.Sequential(*[nn.Linear(7, 7)] * 2)
        self.head = nn.Linear(7, 23)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.randn(7))
        self.register_buffer("narrow", torch.randn(2).bfloat16())
        self.register_buffer("count", torch.tensor(seed + 5))

    def forward(self, tokens):
        hidden = self.convolution(self.embedding(tokens).mT).mT
        hidden = hidden + self.shift.to(hidden.dtype)
        logits = self.head(self.twice(self.frozen(hidden).tanh())) * self.scale
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.roll(1).flatten())


def optimizer_of(model):
    trained = [it for it in model.parameters() if it.requires_grad]
    groups = [
        {"params": [it for it in trained if it.ndim > 1], "weight_decay": 0.1},
        {"params": [it for it in trained if it.ndim <= 1], "weight_decay": 0.0, "lr": 0.03},
    ]
    return torch.optim.AdamW(groups, lr=0.01)


def as_fused_adam(optimizer, saved):
    """Give a state dict the form of DeepSpeed's FusedAdam, which takes minutes to compile."""
    kept = ("lr", "betas", "eps", "weight_decay", "initial_lr", "params")
    return {
        "state": {key: it | {"step": int(it["step"])} for key, it in saved["state"].items()},
        "param_groups": [
            {key: it[key] for key in kept} | {"bias_correction": True}
            for it in saved["param_groups"]
        ],
    }


def scheduler_of(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def batch(step):
    """The same on every rank, so that the run is the same at every world size."""
    return torch.randint(23, (4, 5), generator=torch.Generator().manual_seed(step))


def run(deepspeed, folder, case):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    zero, precision = CASES[case]
    zero = zero | {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.0, **precision}
    optimizer = optimizer_of(model := Model())
    if "fused" in case:
        optimizer.register_state_dict_post_hook(as_fused_adam)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=scheduler_of,
        config=config | {"zero_optimization": zero},
    )
    for step in range(1, LAST + 1):
        engine.backward(engine(batch(step)))
        engine.step()
        if name := {SAVED: case, LAST: f"{case}-last"}.get(step):
            engine.save_checkpoint(
                folder / name,
                client_state={"epoch": 7, "model": "gpt", "best": None},
                exclude_frozen_parameters="without-frozen" in case,
            )
            if engine.global_rank == 0 and zero["stage"]:
                try:
                    converted = get_fp32_state_dict_from_zero_checkpoint(folder / name)
                except ValueError as error:
                    converted = str(error)
                torch.save(converted, folder / f"{name}.pt")
    try_to_save(engine, folder / f"{case}-by-us")
    engine.destroy()


def try_to_save(engine, path):
    """Save and restore the live model with Shardkeep, and note how each call ended."""
    ends, plain = [], shardkeep.save({"model": Model()}, path.with_name("plain"))
    for model in (engine, engine.module):
        ends.append(faults.outcome(shardkeep.save, {"model": model}, path))
        ends.append(faults.outcome(shardkeep.restore, plain, {"model": model}))
    if engine.global_rank == 0:
        path.with_suffix(".txt").write_text("\n".join(map(str, ends)))


def save_for_layouts(deepspeed, folder):
    """The job of `layouts`, after two steps at stage 3, in `layouts/`."""
    job = layouts.Single()
    config = {"train_micro_batch_size_per_gpu": 8, "gradient_clipping": 0.0}
    config["zero_optimization"] = {"stage": 3, "reduce_bucket_size": 1000}
    engine, *_ = deepspeed.initialize(
        model=job.model, optimizer=job.optimizer, lr_scheduler=job.scheduler, config=config
    )
    for inputs, targets in map(layouts.batch, (1, 2)):
        engine.backward(nn.functional.mse_loss(engine(inputs), targets))
        engine.step()
    engine.save_checkpoint(folder / "layouts")
    engine.destroy()


def save_model_parallel(deepspeed, folder):
    """A mixture of experts in `experts/`, and a pipeline in `pipeline/`."""
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    size = torch.distributed.get_world_size()
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}}
    model = MoE(4, nn.Linear(4, 4), num_experts=size, ep_size=size)
    optimizer = torch.optim.Adam(split({"params": list(model.parameters()), "name": "all"}))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.save_checkpoint(folder / "experts", "tag")
    model = deepspeed.PipelineModule([nn.Linear(4, 4) for _ in range(size)], num_stages=size)
    optimizer = torch.optim.Adam(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.save_checkpoint(folder / "pipeline", "tag")


if __name__ == "__main__":
    deepspeed = other_tools.import_deepspeed()
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it.
    deepspeed.init_distributed("gloo")
    for case in CASES:
        run(deepspeed, Path(sys.argv[1]), case)
    save_for_layouts(deepspeed, Path(sys.argv[1]))
    save_model_parallel(deepspeed, Path(sys.argv[1]))

"""Tiny runs of transformers' Trainer and TRL's, with Shardkeep and without."""

import os
import signal
import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

from shardkeep.launch.huggingface import ShardkeepTrainer, ShardkeepTrainerMixin
from tests.support.accelerate_ranks import as_under_torchrun

VOCABULARY = 62


def base_model(seed=0):
    """It has dropout, so a run is exact only if the generators are restored."""
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=25,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def with_lora(model, seed=0):
    import peft

    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1))


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", eos_token="w2"
    )


def rows(count=20, seed=1):
    tokens = torch.randint(VOCABULARY, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens.tolist()]


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    options = {
        "max_steps": 8,
        "save_steps": 2,
        "logging_steps": 1,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-2,
        "warmup_steps": 2,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(str(folder), **options | changes)


class Scores(transformers.TrainerCallback):
    """A `compute_metrics` that gives a score of the test's choice at each step."""

    def __init__(self, scores):
        self.scores = scores

    def on_step_end(self, args, state, control, **_):
        self.step = state.global_step

    def __call__(self, predictions):
        return {"score": self.scores[self.step], "by_class": [1, 2]}


class Stop(transformers.TrainerCallback):
    """Interrupts training before the step that follows `step`."""

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise InterruptedError


def trainer(folder, kind=ShardkeepTrainer, *, model=None, scores=None, given=None, **changes):
    """`given` goes to the Trainer, and `changes` to its arguments."""
    given = {"train_dataset": rows(), **(given or {})}
    if scores:
        scorer = Scores(scores)
        given["callbacks"] = [scorer, *given.get("callbacks", ())]
        given |= {"eval_dataset": rows(4, seed=2), "compute_metrics": scorer}
        best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score"}
        changes = best | {"load_best_model_at_end": True} | changes
    if "model_init" not in given:
        given["model"] = base_model() if model is None else model
    made = kind(args=arguments(folder, **changes), **given)
    made.remove_callback(transformers.PrinterCallback)
    return made


def train_until(step, made, *args):
    made.add_callback(Stop(step))
    try:
        made.train(*args)
    except InterruptedError:
        return made
    raise AssertionError("the run was not interrupted")


def whole(tensor):
    gathered = tensor.full_tensor() if isinstance(tensor, DTensor) else torch.as_tensor(tensor)
    return gathered.detach().clone()


def weights(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def outcome(made):
    """The weights, the optimizer's state, the rate and each step's loss."""
    states = made.optimizer.state_dict()["state"]
    return {
        "weights": weights(made.model),
        "optimizer": {i: {k: whole(v) for k, v in it.items()} for i, it in states.items()},
        "rate": made.lr_scheduler.get_last_lr(),
        "losses": [it["loss"] for it in made.state.log_history if "loss" in it],
    }


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def on_ranks(layout, folder, pretrained, *, stock=False, **changes):
    """A Trainer of this rank, under "ddp" or "fsdp2", or TRL's with LoRA for "sft"."""
    as_under_torchrun()
    changes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2} | changes
    if layout == "sft":
        return _sft(folder, pretrained, stock, changes)
    sharding = {}
    if layout == "fsdp2":
        from transformers.distributed import DistributedConfig

        sharding["distributed_config"] = DistributedConfig(fsdp_size=dist.get_world_size())
    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained, **sharding)
    kind = transformers.Trainer if stock else ShardkeepTrainer
    return trainer(folder, kind, model=model, **changes)


def _sft(folder, pretrained, stock, changes):
    import datasets
    import peft
    import trl

    class ShardkeepSFTTrainer(ShardkeepTrainerMixin, trl.SFTTrainer):
        pass

    transformers.set_seed(0)
    return (trl.SFTTrainer if stock else ShardkeepSFTTrainer)(
        model=transformers.AutoModelForCausalLM.from_pretrained(pretrained),
        args=arguments(folder, trl.SFTConfig, bf16=False, **changes),
        train_dataset=datasets.Dataset.from_list([{"input_ids": it["input_ids"]} for it in rows()]),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2, lora_dropout=0.1),
    )


def die_in_the_save_of(step):
    """From now on, this process is killed as it opens its shard of that step."""

    def hook(event, details):
        if event == "open" and f"step-{step:08d}" in str(details[0]) and "rank-" in str(details[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)

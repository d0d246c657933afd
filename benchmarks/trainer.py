"""How long a save pauses transformers' Trainer, stock and on Shardkeep.

    python -m benchmarks.trainer [--layers 5] [--rounds 3] [--folder DIR]

Under torchrun it measures DDP. The two Trainers take turns, on one model. A pause is the time
that a save takes, on the slowest rank. "Opens" lasts from the same start until `checkpoint-N` is
there, which stock Trainer does not fsync. Training is taken to outlast each write, so the next step
begins only once the storage is idle.
"""

import argparse
import os
import shutil
import statistics
import time
from pathlib import Path

import torch
import transformers

from harness import loopback
from shardkeep.launch.huggingface import ShardkeepTrainer

TARGET = 0.25
SAVES = 3
"""In each turn. The first also sets up the pool and the plan, and is shown apart."""


class Timed:
    """Goes before either Trainer, and notes each pause and when its folder opens."""

    def _maybe_log_save_evaluate(self, *args, **kwargs):
        if not self.control.should_save:
            return
        self.accelerator.wait_for_everyone()
        began = time.perf_counter()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        pause = time.perf_counter() - began
        output_dir = Path(self.args.output_dir)
        while not (output_dir / f"checkpoint-{self.state.global_step}").exists():
            time.sleep(0.005)
        self.times.append((pause, time.perf_counter() - began))
        while len(list(output_dir.glob("*checkpoint-*"))) > 1:
            time.sleep(0.05)
        os.sync()


def times(kind, model, folder):
    args = transformers.TrainingArguments(
        str(folder),
        max_steps=SAVES,
        save_steps=1,
        save_total_limit=1,
        per_device_train_batch_size=1,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 64
    trainer = type("Timed", (Timed, kind), {"times": []})(model, args, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    seconds = torch.tensor([trainer.times], device=args.device)
    slowest = trainer.accelerator.gather(seconds).amax(0).tolist()
    if args.process_index == 0:
        shutil.rmtree(folder)
    trainer.accelerator.wait_for_everyone()
    return slowest


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=5, help="51 MB of model each")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default="runs", help="on the disk to be measured")
    args = parser.parse_args()
    loopback.apply()
    transformers.utils.logging.disable_progress_bar()
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=args.layers,
        num_attention_heads=16,
    )
    model = transformers.LlamaForCausalLM(config)
    turns = {transformers.Trainer: [], ShardkeepTrainer: []}
    for _ in range(args.rounds):
        for kind, seen in turns.items():
            seen.append(times(kind, model, args.folder / f"benchmark-{kind.__name__}"))
    if int(os.environ.get("RANK", 0)):
        return
    size, ranks = sum(it.nbytes for it in model.parameters()), os.environ.get("WORLD_SIZE", 1)
    print(f"A model of {size / 1e6:.0f} MB with AdamW, {ranks} ranks, {args.rounds} rounds\n")
    print("| Trainer | First pause, s | Later pauses, s | The folder opens, s |\n|---|--:|--:|--:|")
    later = {}
    for kind, seen in turns.items():
        first = statistics.median(turn[0][0] for turn in seen)
        later[kind] = statistics.median(pause for turn in seen for pause, _ in turn[1:])
        opens = statistics.median(seconds for turn in seen for _, seconds in turn[1:])
        print(f"| `{kind.__name__}` | {first:.3f} | {later[kind]:.3f} | {opens:.3f} |")
    ratio = later[ShardkeepTrainer] / later[transformers.Trainer]
    print(f"\nThe pause is {ratio:.2f} of stock's. The target is at most {TARGET}.")


if __name__ == "__main__":
    main()

"""How long a save pauses transformers' Trainer, stock and on Shardkeep.

    python -m benchmarks.trainer [--layers 5] [--rounds 3] [--folder DIR]

Under torchrun it measures DDP. The two Trainers take turns, on one model. A pause lasts from the
end of a step until `on_save`, on the slowest rank. Training is taken to outlast each write, so
the next step begins only once the storage is idle.
"""

import argparse
import os
import shutil
import statistics
import time
from pathlib import Path

import torch
import transformers

import shardkeep
from harness import loopback
from shardkeep.launch.huggingface import ShardkeepTrainer

TARGET = 0.25
SAVES = 3
"""In each turn. The first also sets up the pool and the plan, and is shown apart."""


class PhaseTimer(transformers.TrainerCallback):
    def __init__(self):
        self.pauses = []

    def on_step_end(self, args, state, control, **_):
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        self.began = time.perf_counter()

    def on_save(self, args, state, control, **_):
        self.pauses.append(time.perf_counter() - self.began)
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        while not folder.exists() or len(shardkeep.checkpoints(args.output_dir)) > 1:
            time.sleep(0.05)
        os.sync()


def pauses(kind, model, folder):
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
    timer = PhaseTimer()
    trainer = kind(model, args, train_dataset=rows, callbacks=[timer])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    seconds = torch.tensor([timer.pauses], device=args.device)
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
            seen.append(pauses(kind, model, args.folder / f"benchmark-{kind.__name__}"))
    if int(os.environ.get("RANK", 0)):
        return
    size, ranks = sum(it.nbytes for it in model.parameters()), os.environ.get("WORLD_SIZE", 1)
    print(f"A model of {size / 1e6:.0f} MB with AdamW, {ranks} ranks, {args.rounds} rounds\n")
    print("| Trainer | First pause, s | Later pauses, s |\n|---|--:|--:|")
    later = {}
    for kind, seen in turns.items():
        later[kind] = statistics.median(pause for turn in seen for pause in turn[1:])
        first = statistics.median(turn[0] for turn in seen)
        print(f"| `{kind.__name__}` | {first:.3f} | {later[kind]:.3f} |")
    ratio = later[ShardkeepTrainer] / later[transformers.Trainer]
    print(f"\nThe pause is {ratio:.2f} of stock's. The target is at most {TARGET}.")


if __name__ == "__main__":
    main()

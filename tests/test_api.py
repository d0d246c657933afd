"""Programs are written against these names. A release may add to them, and change none."""

import dataclasses
import inspect
import operator

import pytest
import typer

import shardkeep
from harness import needs
from shardkeep import cli

PATHS = "storage_options=None, filesystem=None"
RANKS = "process_group=None, collective=True"
SIGNATURES = {
    "Checkpointer": "(root, *, keep_last=None, keep_every=None, keep_best=None, keep_only=None, "
    f"staging_bytes=None, timeout=300.0, max_failures=0, reuse_unchanged=False, local=None, "
    f"check_finite=True, share_reads=True, overlap=False, {PATHS}, {RANKS})",
    "Checkpointer.save": "(self, step, state, *, metrics=None, metadata=None, durable=True)",
    "Checkpointer.resume": "(self, state, *, step=None, strict=True, rename=None, skip=None, "
    "grow=None)",
    "Checkpointer.wait": "(self)",
    "Checkpointer.close": "(self)",
    "save": f"(state, path, *, step=0, metadata=None, check_finite=True, timeout=300.0, "
    f"{PATHS}, {RANKS})",
    "restore": f"(source, state, *, step=None, strict=True, only=None, rename=None, skip=None, "
    f"grow=None, share_reads=True, "
    f"timeout=300.0, {PATHS}, {RANKS})",
    "load": f"(source, *, step=None, only=None, rename=None, {PATHS})",
    "export": "(source, destination, *, step=None, only=None, rename=None, dtype=None, "
    f"metadata=None, overwrite=False, collective=False, {PATHS}, progress=None)",
    "open": f"(source, *, step=None, {PATHS})",
    "verify": f"(source, *, step=None, {PATHS}, progress=None)",
    "checkpoints": f"(root, *, all=False, {PATHS})",
    "average": f"(sources, weights=None, *, last=None, step=None, same_run=False, {PATHS})",
    "pin": f"(source, *, step=None, {PATHS})",
    "unpin": f"(source, *, step=None, {PATHS})",
    "follow": f"(root, *, after=None, timeout=None, {PATHS})",
    "thin": f"(source, *, only, step=None, force=False, {PATHS}, progress=None)",
    "remove": f"(source, *, step=None, force=False, {PATHS})",
    "copy": "(source, root, *, step=None, storage_options=None, root_storage_options=None, "
    "filesystem=None, progress=None)",
    "ElasticDataLoader": "(dataset, *, global_batch_size, shuffle=False, seed=0, "
    "process_group=None, **loader_options)",
    "ElasticDataLoader.set_epoch": "(self, epoch)",
    "PerRank": "(x, reshard=None)",
    "RNG": "()",
    "Sharded": "(local, shape, offset)",
    "Stages": "(*parts)",
    "Trainable": "(model)",
}
LAUNCHERS = {
    ("preemption", "Preemption"): "checkpointer every_minutes every_steps signals",
    ("preemption", "Preemption.check"): "self step state save metrics metadata durable",
    ("preemption", "Preemption.close"): "self",
    ("ray_train", "RayCheckpointer"): "staging_bytes timeout reuse_unchanged max_failures "
    "local check_finite share_reads overlap",
    ("lightning", "ShardkeepIO"): "metadata max_failures check_finite",
    ("lightning", "ShardkeepStrategy"): "metadata max_failures check_finite options",
    ("lightning", "ShardkeepModelParallelStrategy"): "metadata max_failures check_finite options",
    ("huggingface", "ShardkeepTrainer"): "args checkpointer_options hub_files kwargs",
    ("huggingface", "ShardkeepTrainerMixin"): "args checkpointer_options hub_files kwargs",
    ("huggingface", "load_pretrained"): "source model",
    ("huggingface", "export_pretrained"): "source folder model step only dtype merge collective "
    "overwrite",
}
ERRORS = {
    "CheckpointError": Exception,
    "CheckpointNotFoundError": FileNotFoundError,
    "CorruptCheckpointError": Exception,
    "NewerFormatError": Exception,
    "OutcomeUnknownError": Exception,
    "RankLostError": TimeoutError,
    "StateChangedError": ValueError,
    "StateMismatchError": ValueError,
    "StorageError": OSError,
    "SupersededError": Exception,
    "UnsupportedStateError": TypeError,
    "UsageError": ValueError,
}
COMMON = "--json --storage-option -o"
COMMANDS = {
    "ls": f"root {COMMON}",
    "history": f"root --html {COMMON}",
    "show": f"source --step --only --depth {COMMON}",
    "verify": f"source --step --all {COMMON}",
    "export": "source destination --step --only --rename --average --dtype --metadata --force "
    f"{COMMON}",
    "diff": f"first second --step --only --second-step --second-only {COMMON}",
    "stats": f"source --step --only --sort {COMMON}",
    "doctor": f"root --size --local --local-dir {COMMON}",
    "pin": f"source --step {COMMON}",
    "unpin": f"source --step {COMMON}",
    "thin": f"source --only --step --force {COMMON}",
    "rm": f"source --step --force {COMMON}",
    "follow": f"root --after --timeout run {COMMON}",
    "cp": f"source root --step {COMMON} --root-storage-option",
    "clean": f"root --delete --idle {COMMON}",
}


def signature(module, name):
    parameters = inspect.signature(operator.attrgetter(name)(module)).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_the_public_names_are_these():
    callables = {name for name in SIGNATURES if "." not in name} - {"open"}
    assert set(shardkeep.__all__) == {*callables, *ERRORS, "Checkpoint", "CheckpointWarning"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_stay(name):
    assert signature(shardkeep, name) == SIGNATURES[name]


@pytest.mark.parametrize(("module", "name"), LAUNCHERS)
def test_the_launchers_arguments_stay(module, name):
    found = operator.attrgetter(name)(needs.module(f"shardkeep.launch.{module}"))
    assert " ".join(inspect.signature(found).parameters) == LAUNCHERS[module, name]


@pytest.mark.parametrize("name", ERRORS)
def test_errors_keep_their_bases(name):
    assert {shardkeep.CheckpointError, ERRORS[name]} <= set(getattr(shardkeep, name).__mro__)


def test_a_checkpoint_keeps_its_fields():
    names = " ".join(field.name for field in dataclasses.fields(shardkeep.Checkpoint))
    assert names == (
        "step path metrics metadata world_size nbytes created missing unexpected mismatched parent "
        "pinned timings marks"
    )


def test_the_commands_keep_their_arguments_and_flags():
    commands = typer.main.get_command(cli.app).commands
    assert {
        name: " ".join(flag for parameter in command.params for flag in parameter.opts)
        for name, command in commands.items()
    } == COMMANDS

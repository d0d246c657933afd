"""The subcommands: their arguments, their help, and the module that each one calls.

Importing torch takes seconds, so the modules that need it are imported inside the subcommands.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
from typing import Annotated, Any

import typer

from shardkeep import errors
from shardkeep.cli import (
    attempts,
    exit_codes,
    fast_saves,
    following,
    inputs,
    local_folders,
    terminal,
)
from shardkeep.common.deadline import DEFAULT_TIMEOUT
from shardkeep.common.schema import THINNED, Checkpoint
from shardkeep.offline import pins
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import locate

app = typer.Typer(
    help="Inspect, verify, compare and export checkpoints: Shardkeep's, torch files, safetensors, "
    "and the folders of DCP, DeepSpeed, verl, the Trainer and Accelerate, on disk or at a URL.",
    epilog="Exit status: 0 done, 1 different or slow, 2 wrong usage, 3 not found, 4 damaged, "
    "5 storage failed, 6 unsupported.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Root = Annotated[str, typer.Argument(help="The folder or URL that a job saves to.")]
RootOrLocal = Annotated[str, typer.Argument(help="A root, or a node's `local` directory.")]
Source = Annotated[str, typer.Argument(help="A root, one checkpoint, or another tool's.")]
OwnSource = Annotated[str, typer.Argument(help="A root, or one checkpoint in it.")]
Step = Annotated[
    str | None, typer.Option(metavar="N|best", help="This step of a root, not the newest.")
]
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="Just this entry, such as model. May be repeated."),
]
Force = Annotated[
    bool,
    typer.Option("--force", help="Even if the run could not resume. Without --step, the newest."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Storage = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        "-o",
        metavar="KEY=VALUE",
        help="An fsspec option, such as endpoint_url=http://host:9000. May be repeated.",
    ),
]


def _selection(only: list[str] | None) -> str | list[str] | None:
    """Turn `--only` into `only=`. One path selects that entry itself, not a tree around it."""
    return only[0] if only and len(only) == 1 else only or None


def _locate_readable(source: str, options: dict[str, Any]) -> StoragePath:
    return local_folders.check_can_be_read(locate(source, options))


def _check_is_root(path: str, options: dict[str, Any]) -> None:
    local_folders.check_is_outside(locate(path, options))


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        import importlib.metadata

        terminal.print_line(f"shardkeep {importlib.metadata.version('shardkeep')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def ls(root: RootOrLocal, as_json: Json = False, storage: Storage = None) -> None:
    """List a root's checkpoints and unfinished attempts, or a node's fast saves, oldest first."""
    location = locate(root, inputs.storage_options(storage))
    if local_contents := local_folders.find(location):
        rows = fast_saves.listing(local_contents)
        if as_json:
            terminal.print_json(rows)
        else:
            fast_saves.print_listing(location, rows)
        fast_saves.mention_other_users(local_contents)
    else:
        rows = attempts.listing(location)
        if as_json:
            terminal.print_json(rows)
        else:
            attempts.print_listing(location, rows)


@app.command()
def history(
    root: Root,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a page with charts.")
    ] = None,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """List a run's jobs, with their resumes, saves and pauses, and the steps and time lost."""
    from shardkeep.cli import history, history_page, history_table

    options = inputs.storage_options(storage)
    _check_is_root(root, options)
    report = history.of_root(locate(root, options))
    if html is not None:
        history_page.write(report, locate(html, options))
    if as_json:
        terminal.print_json(dataclasses.asdict(report))
    else:
        history_table.print_table(report)


@app.command()
def show(
    source: Source,
    step: Step = None,
    only: Only = None,
    depth: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Levels of the tree to print.")
    ] = None,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Print the metadata and the tree, with shapes, dtypes and layouts. Reads no tensor."""
    from shardkeep.cli import contents
    from shardkeep.offline import loading

    location = _locate_readable(source, inputs.storage_options(storage))
    summary = loading.with_source(
        location,
        inputs.step(step),
        lambda opened: contents.summary(opened, _selection(only), depth),
    )
    if as_json:
        terminal.print_json(summary)
    else:
        contents.print_summary(summary)


@app.command()
def verify(
    source: Source,
    step: Step = None,
    every: Annotated[bool, typer.Option("--all", help="Every checkpoint of a root.")] = False,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Read every byte of a checkpoint, and name any damaged file and the tensors in it."""
    from shardkeep.cli import verdicts

    rows = []
    location, wanted = locate(source, inputs.storage_options(storage)), inputs.step(step)
    if local_contents := local_folders.find(location):
        checked = verdicts.on_node(location, local_contents, wanted, every=every)
    else:
        checked = verdicts.of(location, wanted, every=every)
    for row in checked:
        rows.append(row)
        if not as_json:
            verdicts.print_verdict(row)
    if as_json:
        terminal.print_json(rows)
    if any(row["problem"] for row in rows):
        raise typer.Exit(exit_codes.of_error(errors.CorruptCheckpointError))


@app.command()
def export(
    source: Source,
    destination: Annotated[
        str,
        typer.Argument(
            help="NAME.safetensors; FOLDER/ for Hugging Face's layout; any other for a torch file."
        ),
    ],
    step: Step = None,
    only: Only = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OLD=NEW", help="Paths that begin with OLD begin with NEW. May be repeated."
        ),
    ] = None,
    average: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Average the last N healthy checkpoints, up to --step."
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Cast floating tensors, such as to bfloat16.")
    ] = None,
    metadata: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Add this JSON object: a file, - for stdin, or {...}."),
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Replace even a read-only file, another tool's model in a folder, or the source "
            "with a part or a cast of it.",
        ),
    ] = False,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Write a file or a folder that needs no Shardkeep. It appears only when whole.

    It takes constant memory. Under torchrun, the ranks share the work on a folder.
    """
    renames = inputs.renames(rename)
    added_metadata = None if metadata is None else inputs.metadata(metadata)
    options = inputs.storage_options(storage)
    _locate_readable(source, options)
    from shardkeep.cli import torchrun
    from shardkeep.offline import exporting
    from shardkeep.restoring import averaging

    rank, wanted, mean = torchrun.rank(), inputs.step(step), None
    if average:
        mean = averaging.average(source, last=average, step=wanted, storage_options=options)
    group = contextlib.nullcontext() if rank is None else torchrun.process_group(DEFAULT_TIMEOUT)
    with group, terminal.progress("Exporting") as progress:
        exporting.export(
            mean or source,
            destination,
            step=None if average else wanted,
            only=_selection(only),
            rename=renames,
            dtype=dtype,
            metadata=added_metadata,
            overwrite=force,
            collective=rank is not None,
            storage_options=options,
            progress=None if rank else progress,
        )
    if rank:
        return
    fields: dict[str, Any] = {"path": destination}
    wrote = f"Wrote {destination}"
    if mean:
        fields["steps"] = mean.steps
        wrote += f", the mean of steps {', '.join(map(str, mean.steps))}"
    if as_json:
        terminal.print_json(fields)
    else:
        terminal.print_line(wrote)


@app.command()
def diff(
    first: Source,
    second: Annotated[str | None, typer.Argument(help="By default, the first again.")] = None,
    step: Step = None,
    only: Only = None,
    second_step: Annotated[
        str | None, typer.Option(metavar="N|best", help="--step for the second.")
    ] = None,
    second_only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="For the second, instead of --only; / for all of it."),
    ] = None,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Say which keys differ, largest relative change first. The exit status is 1 if any do."""
    if second is None and step == second_step and not second_only:
        raise errors.UsageError("Name a second source, or two steps with --step and --second-step.")
    from shardkeep.cli import differences

    options = inputs.storage_options(storage)
    other = None if second_only == ["/"] else _selection(second_only or only)
    rows, same = differences.between(
        differences.Side(_locate_readable(first, options), inputs.step(step), _selection(only)),
        differences.Side(
            _locate_readable(second or first, options), inputs.step(second_step), other
        ),
    )
    if as_json:
        terminal.print_json({"differences": rows, "same": same})
    else:
        differences.print_differences(rows, same)
    raise typer.Exit(exit_codes.DIFFERENT if rows else 0)


class SortKey(str, enum.Enum):
    norm = "norm"
    rms = "rms"
    max = "max"
    non_finite = "non-finite"


@app.command()
def stats(
    source: Source,
    step: Step = None,
    only: Only = None,
    sort: Annotated[SortKey | None, typer.Option(help="Largest first, by this column.")] = None,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Print each tensor's norm, largest absolute value, and count of NaNs and infinities."""
    location = _locate_readable(source, inputs.storage_options(storage))
    from shardkeep.cli import tensor_stats
    from shardkeep.offline import loading

    measure = functools.partial(tensor_stats.of, location=location, only=_selection(only))
    rows = loading.with_source(location, inputs.step(step), measure)
    if sort:
        tensor_stats.sort(rows, sort.name)
    if as_json:
        terminal.print_json(rows)
    else:
        tensor_stats.print_stats(rows)


def _print_checkpoint(verb: str, checkpoint: Checkpoint, as_json: bool) -> None:
    fields = {"step": checkpoint.step, "path": checkpoint.path, "pinned": checkpoint.pinned}
    if as_json:
        terminal.print_json(fields)
    else:
        terminal.print_line(f"{verb} {checkpoint.path}")


@app.command()
def pin(
    source: OwnSource, step: Step = None, as_json: Json = False, storage: Storage = None
) -> None:
    """Protect a checkpoint from deletion by retention, until it is unpinned."""
    options = inputs.storage_options(storage)
    _check_is_root(source, options)
    pinned = pins.pin(source, step=inputs.step(step), storage_options=options)
    _print_checkpoint("Pinned", pinned, as_json)


@app.command()
def unpin(
    source: OwnSource, step: Step = None, as_json: Json = False, storage: Storage = None
) -> None:
    """Remove a checkpoint's pin, so that retention may delete it again."""
    options = inputs.storage_options(storage)
    _check_is_root(source, options)
    unpinned = pins.unpin(source, step=inputs.step(step), storage_options=options)
    _print_checkpoint("Unpinned", unpinned, as_json)


@app.command()
def thin(
    source: OwnSource,
    only: Annotated[
        list[str],
        typer.Option(metavar="KEY", help="A top-level entry that stays. May be repeated."),
    ],
    step: Step = None,
    force: Force = False,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Delete all of a checkpoint but some entries, such as the model. It is then not resumed."""
    options = inputs.storage_options(storage)
    _check_is_root(source, options)
    from shardkeep.offline import removal

    with terminal.progress("Thinning") as progress:
        left = removal.thin(
            source,
            only=only,
            step=inputs.step(step),
            force=force,
            storage_options=options,
            progress=progress,
        )
    verb = "Thinned" if THINNED in left.marks else "Found nothing to drop from"
    _print_checkpoint(verb, left, as_json)


@app.command()
def rm(
    source: OwnSource,
    step: Step = None,
    force: Force = False,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Delete one checkpoint, unless it is pinned or in use. A root with several needs --step."""
    options = inputs.storage_options(storage)
    _check_is_root(source, options)
    from shardkeep.offline import removal

    path = removal.remove(source, step=inputs.step(step), force=force, storage_options=options)
    if as_json:
        terminal.print_json({"path": path})
    else:
        terminal.print_line(f"Removed {path}")


@app.command()
def follow(
    root: Root,
    after: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Start after this step.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="End after this long with nothing new.")
    ] = None,
    run: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]",
            help="Run this for each checkpoint, with its path added. Retention "
            "spares the checkpoint meanwhile.",
        ),
    ] = None,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Print the path of each checkpoint in a root, and then of each new one."""
    seconds = None if timeout is None else inputs.seconds(timeout)
    options = inputs.storage_options(storage)
    _check_is_root(root, options)
    checkpoints = pins.follow(root, after=after, timeout=seconds, storage_options=options)
    raise typer.Exit(following.show_and_run(checkpoints, run or [], as_json=as_json))


@app.command()
def cp(
    source: OwnSource,
    root: Annotated[str, typer.Argument(help="The folder or URL to commit the copy in.")],
    step: Step = None,
    as_json: Json = False,
    storage: Storage = None,
    root_storage: Annotated[
        list[str] | None,
        typer.Option("--root-storage-option", metavar="KEY=VALUE", help="For ROOT, instead of -o."),
    ] = None,
) -> None:
    """Copy a checkpoint into a root, as its newest: a fork, a backup or a rollback.

    It checks every byte, appears only when whole, and stops a job that is saving to ROOT.
    """
    wanted, options = inputs.step(step), inputs.storage_options(storage)
    root_options = inputs.storage_options(root_storage) if root_storage else None
    _locate_readable(source, options)
    _check_is_root(root, options if root_options is None else root_options)
    from shardkeep.offline import copying

    with terminal.progress("Copying") as progress:
        copied = copying.copy(
            source,
            root,
            step=wanted,
            storage_options=options,
            root_storage_options=root_options,
            progress=progress,
        )
    _print_checkpoint("Committed", copied, as_json)


@app.command()
def clean(
    root: RootOrLocal,
    delete: Annotated[bool, typer.Option("--delete", help="Remove them, not just list.")] = False,
    idle: Annotated[
        str, typer.Option(metavar="TIME", help="How long an attempt must have been unchanged.")
    ] = "24h",
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Find the leftovers of unfinished saves and exports, or of a dead job on a node.

    It never removes a checkpoint from a root. From a `local` directory it removes fast commits
    too, which loses the steps that the root lacks.
    """
    location = locate(root, inputs.storage_options(storage))
    if local_contents := local_folders.find(location):
        rows = fast_saves.clean(local_contents, inputs.seconds(idle), delete=delete)
        if as_json:
            terminal.print_json(rows)
        else:
            fast_saves.print_cleaning(rows)
        fast_saves.mention_other_users(local_contents)
    else:
        rows = attempts.clean(location, inputs.seconds(idle), delete=delete)
        if as_json:
            terminal.print_json(rows)
        else:
            attempts.print_cleaning(rows)


@app.command("doctor")
def run_doctor(
    root: Annotated[str, typer.Argument(help="The folder or URL that a job would save to.")] = ".",
    size: Annotated[
        int, typer.Option(min=1, max=1 << 16, metavar="MIB", help="Of the state on each rank.")
    ] = 256,
    local: Annotated[
        str | None,
        typer.Option(
            "--local",
            "--local-dir",
            metavar="DIR",
            help="Try fast saves too, with this as the node's `local`. Under torchrun, write "
            "--local-dir: it takes --local for one of its own options.",
        ),
    ] = None,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Save, restore and time a made-up state, and say what is wrong or slow. Use torchrun too."""
    from shardkeep.cli import doctor

    show = terminal.print_json if as_json else doctor.print_report
    report = doctor.run(root, inputs.storage_options(storage), size, show, local)
    if report["error"]:
        error_type = getattr(errors, report["error"]["kind"], errors.CheckpointError)
        raise typer.Exit(exit_codes.of_error(error_type))
    raise typer.Exit(exit_codes.SLOW if report["slow"] else 0)

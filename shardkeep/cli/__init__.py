"""The `shardkeep` command's entry point, which turns errors and signals into exit statuses.

The subcommands are in `commands`.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import traceback
import warnings
from typing import Any

from typer.core import TyperCommand

from shardkeep import errors
from shardkeep.cli import exit_codes, terminal
from shardkeep.cli.commands import app

__all__ = ["app", "main"]


class _Command(TyperCommand):
    """Refuses a second value for an option that takes one. Click would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given: list[Any] = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if given.count(option) > 1 and not (option.multiple or option.is_flag):
                ctx.fail(f"{option.opts[0]} takes one value. Run the command once for each.")
        return super().parse_args(ctx, args)


for _command in app.registered_commands:
    _command.cls = _Command


def main() -> None:
    signal.signal(signal.SIGTERM, _exit_on_signal)
    warnings.simplefilter("always", errors.CheckpointWarning)
    warnings.showwarning = lambda message, *_, **__: terminal.print_error("warning", message)
    with contextlib.redirect_stdout(terminal.Output(sys.stdout)):
        try:
            _run_subcommand()
        except terminal.OutputError as failure:
            if isinstance(failure.error, BrokenPipeError):
                sys.exit(exit_codes.PIPE_CLOSED)
            reason = failure.error.strerror or "it is closed"
            terminal.print_error("error", f"Cannot write to standard output: {reason}.")
            sys.exit(exit_codes.of_error(errors.StorageError))


def _run_subcommand() -> None:
    try:
        app(prog_name="shardkeep")
    except errors.CheckpointError as error:
        terminal.print_error("error", error)
        sys.exit(exit_codes.of_error(type(error)))
    except Exception:
        print(errors.safe_message(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(exit_codes.INTERNAL_ERROR)
    finally:
        sys.stdout.flush()


def _exit_on_signal(number: int, _: Any) -> None:
    """Exit by raising `SystemExit`, so that an export removes its temporary file."""
    sys.exit(128 + number)

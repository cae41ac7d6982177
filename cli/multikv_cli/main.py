"""The command group, and how errors become messages and exit statuses."""

import io
import os
import sys
from importlib import import_module
from traceback import walk_tb
from typing import Any

import click

from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.machine import naming_missing_packages
from multikv_conformance.verdict.words import printable
from multikv_contract import BadInput, MultikvError
from multikv_contract.errors import MissingPackage

# Each is the function of that name in the module of that name, imported only when it is run.
_COMMANDS = (
    *("audit", "check", "claims", "diff", "export", "faults", "golden", "kit", "plan", "schema"),
    *("serve", "topology", "vectors"),
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"multikv_cli.{cmd_name}"), cmd_name)
        return command

    def main(self, *args: Any, **kwargs: Any) -> Any:
        """click itself ends quietly when the reader of stdout has gone."""
        try:
            with naming_missing_packages():  # --help imports every command
                return super().main(*args, **kwargs)
        except MissingPackage as error:
            click.echo(f"multikv: {error}", err=True)
            sys.exit(2)
        except OSError as error:
            failure = BadInput(error.strerror or str(error), file=str(error.filename or ""))
            click.echo(printable(f"multikv: {failure}"), err=True)
            sys.stdout = None  # or what it could not write would be tried again at exit
            sys.exit(2)

    def invoke(self, ctx: click.Context) -> object:
        try:
            with naming_missing_packages():
                return super().invoke(ctx)
        except (MultikvError, ProtocolError) as error:
            lines = [str(error)] if isinstance(error, BadInput) else str(error).splitlines()
            click.echo("multikv: " + "\n".join(map(printable, lines)), err=True)
            ctx.exit(2 if isinstance(error, BadInput) else 1)
        except KeyboardInterrupt:
            click.echo("multikv: interrupted", err=True)
            ctx.exit(130)
        except MemoryError:
            click.echo("multikv: the machine is out of memory", err=True)
            ctx.exit(2)
        except SystemExit as stop:
            *_, (frame, line) = walk_tb(stop.__traceback__)
            if frame.f_globals.get("__package__") == __package__:
                raise
            place = f"{frame.f_code.co_name}, {frame.f_code.co_filename}:{line}"
            click.echo(printable(f"multikv: the backend raised {stop!r}, in {place}"), err=True)
            ctx.exit(1)


@click.group("multikv", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="multikv")
def main() -> None:
    """The specification and conformance suite for the KV caches of hybrid LLMs.

    Exit status: 0 all holds; 1 a check failed, the run was inconclusive or the plan was refused;
    2 bad input or usage, a missing package, or a machine that is out of memory or disk;
    130 interrupted, with no file half-written.
    """
    # The tensors are tiny, and idle threads would spin while another process has its turn.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

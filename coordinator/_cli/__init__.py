"""The `coordinator` command. Until a command is chosen, this imports little besides click."""

import signal
import sys
from importlib import import_module

import click

from coordinator._cli.exits import exit_with

# Each command is the attribute of the same name in its module. The summaries are kept here so that
# the list can be shown, or completed, without loading any of them.
SECTIONS = {
    "See it work": {
        "demo": ("demo", "Freeze a leader, with and without the fence."),
        "drill": ("drill", "Rehearse a failure and get a verdict."),
    },
    "Run work on the leader": {
        "run": ("run", "Keep a command running on the leader only."),
        "cron": ("cron", "Run a crontab on the leader only."),
        "preview": ("preview", "Show when a crontab would fire."),
        "once": ("once", "From each host's own cron, run a slot on one host."),
    },
    "Run work on every node": {
        "work": ("work", "Handle the messages of a queue."),
        "queue": ("queue", "Show the queues, and resend or discard dead letters."),
    },
    "Look": {
        "status": ("status", "Show who leads, who waits and what is due."),
        "history": ("history", "Show past terms and runs, and who did what."),
        "logs": ("logs", "Show the output of a run."),
        "dashboard": ("dashboard", "Serve all this, and the controls, to a browser."),
        "doctor": ("doctor", "Check the store and the candidates."),
    },
    "Steer": {
        "handover": ("nodes", "Drain the leader and move leadership."),
        "cordon": ("nodes", "Keep a node from leading."),
        "uncordon": ("nodes", "Undo a cordon."),
        "pause": ("steer", "Skip the slots of a task or an election."),
        "resume": ("steer", "Undo a pause."),
        "trigger": ("steer", "Run a task now, once, on the leader."),
        "cancel": ("steer", "Stop a run that is under way."),
        "realign": ("steer", "Bring back tasks that a wrong clock has put off."),
        "token-floor": ("token_floor", "Recover after the store was restored or replaced."),
    },
}
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"{__name__}.{COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), row[1]) for name, row in section.items()])

    def shell_complete(
        self, ctx: click.Context, incomplete: str
    ) -> "list[click.shell_completion.CompletionItem]":
        from click.shell_completion import CompletionItem

        return [
            CompletionItem(name, help=summary)
            for name, (_, summary) in COMMANDS.items()
            if name.startswith(incomplete)
        ] + click.Command.shell_complete(self, ctx, incomplete)


@click.group(
    cls=LazyGroup,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""\b
Examples:
  coordinator demo
  export COORDINATOR_URL=etcd://a:2379,b:2379,c:2379/prod
  coordinator cron nightly /etc/coordinator/crontab
  coordinator status

\b
Exit codes: 0 done, 1 refused or failed, 2 bad input, 69 store or fence unreachable,
70 internal error, 130 interrupted. `run` and `once` pass on their command's.

\b
Completion (also zsh_source, fish_source):
  eval "$(_COORDINATOR_COMPLETE=bash_source coordinator)"
""",
)
@click.version_option(package_name="fenced-coordinator", message="%(prog)s %(version)s")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Elect one leader, run scheduled work on it, and fence its writes.

    Options such as --url go after the command's name. Every command has its own --help.
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def main(args: list[str] | None = None) -> None:
    if args is None and sys.argv[1:2] == ["cron"]:
        # A reload asked for while we start needs nothing done: the file has yet to be read.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    exit_with(lambda: cli.main(args, prog_name="coordinator", standalone_mode=False))

"""`coordinator queue`: what the queues of a database hold, and what to do with dead letters."""

import json
import time
from contextlib import closing

import click

from coordinator._cli import options
from coordinator._cli.printing import print_json, span, table
from coordinator._errors import ConfigError, CoordinatorError
from coordinator._model import printable
from coordinator._runtime.signals import stopping_on_signals
from coordinator._runtime.threads import SIGNAL_POLL
from coordinator.queue import DeadLetter, QueueAdmin, QueueStats


@click.command(
    epilog="""\b
Examples:
  export COORDINATOR_DATABASE=postgresql://db/shop
  coordinator queue
  coordinator queue reminders
  coordinator queue reminders --resend 17 --discard 18
"""
)
@click.argument("name", required=False)
@options.database
@click.option("--resend", metavar="ID", type=int, multiple=True, help="Try a dead letter again.")
@click.option("--discard", metavar="ID", type=int, multiple=True, help="Delete a dead letter.")
@click.option("--limit", default=20, show_default=True, help="Dead letters to list.")
@click.option("--after", metavar="ID", default=0, help="List the dead letters after this one.")
@options.listen_for_queues
@options.as_json
@options.logs("warning")
def queue(
    name: str | None,
    database: str | None,
    resend: tuple[int, ...],
    discard: tuple[int, ...],
    limit: int,
    after: int,
    listen: str | None,
    as_json: bool,
) -> None:
    """Show each queue's depth, oldest due message and dead letters. With NAME, list those.

    --resend and --discard may be repeated. With --listen it prints nothing, and serves the same
    figures until it is stopped.
    """
    if database is None or not database.strip():
        raise ConfigError(
            "no database: pass --database or set COORDINATOR_DATABASE, to the URL that the "
            "queue was given, such as postgresql://db/shop"
        )
    with closing(QueueAdmin(database)) as admin:
        if (path := admin._database.path) and not path.exists():
            raise ConfigError(f"there is no database {str(path)!r}: check the path in --database")
        if resend or discard:
            if name is None:
                raise ConfigError("name the queue, as in `coordinator queue NAME --resend ID`")
            _settle(admin, name, resend, discard, as_json)
        elif listen is not None:
            _export(admin, name, listen)
        else:
            queues = admin.queues() if name is None else [admin.stats(name)]
            letters = []
            if name is not None and queues[0].dead:
                letters = admin.dead_letters(name, limit=limit, after=after)
            _show(queues, letters, as_json)


def _show(queues: list[QueueStats], letters: list[DeadLetter], as_json: bool) -> None:
    if as_json:
        print_json({"queues": queues, "dead_letters": letters})
        return
    if not queues:
        click.echo("No queue in this database holds a message.")
        return
    lines = table(
        ["QUEUE", "DEPTH", "OLDEST", "RUNNING", "DELAYED", "DEAD"],
        (
            (
                q.name,
                q.depth,
                span(q.oldest_due_seconds) if q.depth else None,
                q.running,
                q.delayed,
                q.dead,
            )
            for q in queues
        ),
    )
    if letters:
        rows = (
            (d.id, d.sent_at, d.key, printable(json.dumps(d.body, ensure_ascii=False), 40), d.error)
            for d in letters
        )
        lines += ["", *table(["ID", "SENT", "KEY", "BODY", "ERROR"], rows)]
    click.echo("\n".join(lines))


def _settle(
    admin: QueueAdmin, name: str, resend: tuple[int, ...], discard: tuple[int, ...], as_json: bool
) -> None:
    if both := set(resend) & set(discard):
        raise ConfigError(f"{min(both)} is given to both --resend and --discard: choose one")
    done: dict[str, list[int]] = {"resent": [], "discarded": [], "not_found": []}
    for word, act, ids in (("resent", admin.resend, resend), ("discarded", admin.discard, discard)):
        for id in dict.fromkeys(ids):
            found = act(name, id)
            done[word if found else "not_found"].append(id)
            if found and not as_json:
                click.echo(f"{word.capitalize()} {id}.")
    if as_json:
        print_json(done)
    if done["not_found"]:
        raise CoordinatorError(
            f"queue {name!r} has no dead letter {', '.join(map(str, done['not_found']))}: "
            f"`coordinator queue {name}` lists them"
        )


def _export(admin: QueueAdmin, name: str | None, address: str) -> None:
    from coordinator.metrics import serve_queues

    signals: list[object] = []
    with (
        stopping_on_signals(lambda *args: signals.append(args)),
        serve_queues(admin, address, name=name),
    ):
        while not signals:
            time.sleep(SIGNAL_POLL)

"""`coordinator token-floor`: the way back after a store was restored, wiped or replaced."""

import os
from collections.abc import Sequence

import click

from coordinator._address import Address, redact
from coordinator._cli import operating, options
from coordinator._cli.fences import open_fence
from coordinator._cli.output import print_json
from coordinator._engine import keys
from coordinator._engine.engine import Engine
from coordinator._errors import ConfigError, Conflict
from coordinator._operator import controls


@click.command(
    "token-floor",
    epilog="""\b
Examples:
  coordinator token-floor billing --fence postgresql://db/bank --url etcd://a:2379/prod
  coordinator token-floor reports --fence file:///srv/reports --fence redis://cache:6379/0
""",
)
@options.name
@options.fences
@operating.unused_node
@operating.common
def token_floor(name: str, fences: Sequence[str], url: str, ttl: float, as_json: bool) -> None:
    """Make the fences of election NAME trust this store, and lift its tokens above theirs.

    Run it after the store was restored, wiped or replaced, and give every fence of the election.
    From then on they refuse any node that is left on another store. It is safe to repeat, at the
    cost of one change of leader.
    """
    if not fences:
        raise ConfigError("no fence: pass --fence URL for each one, or set COORDINATOR_FENCE")
    opened = [open_fence(each) for each in fences]
    for where, fence in zip(fences, opened, strict=True):
        path = getattr(fence, "_path", None) if where.lower().startswith("sqlite") else None
        if path and not os.path.exists(path):
            raise ConfigError(f"there is no SQLite file {str(path)!r}: check the --fence URL")

    async def lift(engine: Engine) -> tuple[str, list[int]]:
        await engine.store.within(engine.records.get(keys.control(name)), operating.LIMIT)
        work = controls.token_floor(engine, name, opened)
        # Each fence may have to wait out a frozen writer.
        limit = operating.LIMIT + 2 * ttl * len(opened)
        return engine.namespace, await engine.store.within(work, limit)

    # A new server has no tables yet, but a mistyped file must not become the store that is trusted.
    create = not Address.parse(url).scheme.startswith("sqlite")
    namespace, tokens = operating.operate(url, ttl, lift, create=create)
    if not any(tokens):
        raise Conflict(
            f"no fence has ever seen election {name!r} of namespace {namespace!r}: check the name "
            "and the --fence URL, and that --url has the same namespace as the old store"
        )
    held = list(zip(map(redact, fences), tokens, strict=True))
    if as_json:
        rows = [{"fence": where, "token": token} for where, token in held]
        return print_json({"election": name, "floor": max(tokens), "fences": rows})
    for where, token in held:
        click.echo(f"{where} {f'held token {token}' if token else 'had never seen this election'}")
    click.echo(f"{name}: tokens now start above {max(tokens)}. Candidates need no restart.")

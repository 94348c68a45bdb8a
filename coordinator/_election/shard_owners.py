"""Which node should own which shard."""

from collections import Counter
from collections.abc import Sequence


def assign(owners: Sequence[str | None], members: Sequence[str]) -> list[str | None]:
    """Bring the members' loads within one of each other, moving as few shards as can be."""
    if not members:
        return [None] * len(owners)
    loads = Counter(owners)
    share, spare = divmod(len(owners), len(members))
    # The larger shares go to those who hold most already, since that saves a move each.
    ranked = sorted(members, key=lambda member: -loads[member])
    room = {member: share + (rank < spare) for rank, member in enumerate(ranked)}
    kept: list[str | None] = []
    for owner in owners:
        if owner is not None and room.get(owner, 0) > 0:
            room[owner] -= 1
            kept.append(owner)
        else:
            kept.append(None)
    takers = (member for member in ranked for _ in range(room[member]))
    return [owner or next(takers) for owner in kept]

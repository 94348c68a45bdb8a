"""Names the likely mistake behind a broken check, from the requests around one freeze."""

from collections.abc import Iterator

from coordinator._drills.traffic import Request, SeenTransaction


def likely_cause(old: list[Request], new: list[Request], replaced: float) -> str:
    """`old` were sent by the frozen leader since its run began, and `new` by its successor.

    `replaced` is when the successor was seen to lead. Empty if the requests show nothing.
    """
    fenced_on = {r.connection for r in old if any(each.fenced for _, each in r.statements)}
    repeated = {text for _, text, _, _ in _writes(new)}
    writes = list(_writes(old))
    for request, text, transaction, at in writes:
        if at >= replaced and not transaction.fenced:
            late = f"{request.node}'s {text} reached {request.resource} after it was replaced"
            if any(r.connection in fenced_on and r.resource == request.resource for r in old) and (
                request.connection not in fenced_on
            ):
                return (
                    f"a write through a second connection. {late}, on another connection than "
                    "its fenced one. Make it on the fence's connection"
                )
            return (
                f"an unfenced write. {late}, and no fence checked it. Put it behind a fence, or "
                "give an outside service run.key as an idempotency key"
            )
    for request, text, transaction, _ in writes:
        if text in repeated and not transaction.has_step:
            return (
                f"an effect outside once, repeated. {request.node} had made its {text}, and the "
                "rerun made it again. A fence does not stop that: make it a once step, or "
                "idempotent"
            )
    return ""


def _writes(requests: list[Request]) -> Iterator[tuple[Request, str, SeenTransaction, float]]:
    """Those that were not left uncommitted, each with when it or its commit was delivered."""
    for request in requests:
        for statement, transaction in request.statements:
            lost = transaction.rolled_back or (transaction.begun and not transaction.commit)
            at = (transaction.commit or request).delivered
            if statement.kind == "write" and at and not lost:
                yield request, statement.text, transaction, at

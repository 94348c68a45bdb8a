"""Keeps Alembic's autogenerate from proposing to drop our tables."""


def include_object(
    item: object, name: str | None, type_: str, reflected: bool, compare_to: object
) -> bool:
    """For Alembic's `context.configure`: leaves out `coordinator_` tables that no model has."""
    unknown = type_ == "table" and reflected and compare_to is None
    return not (unknown and (name or "").startswith("coordinator_"))

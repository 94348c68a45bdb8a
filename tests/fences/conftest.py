from tests.support.databases import db, lead

__all__ = ["db", "lead"]

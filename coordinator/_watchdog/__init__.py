"""A small separate process that acts when its parent cannot.

It starts commands, each in a process group of its own, and ends them before the lease can lapse
or as soon as the parent dies. With fast failover it then revokes the dead parent's lease.

`parent` runs in the parent, `__main__` is the process, and `channel` lies between them.
"""

from coordinator._watchdog.parent import Command, CommandResult, Launch, Watchdog

__all__ = ["Command", "CommandResult", "Launch", "Watchdog"]

"""The sync and asyncio interfaces: thin faces of the one engine."""

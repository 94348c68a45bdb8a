"""The sync and asyncio interfaces: both are thin layers over the one engine."""

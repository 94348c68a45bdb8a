"""Finding a back end by its URL scheme. Ours are found like anybody's, and load only when used."""

from importlib.metadata import entry_points

from coordinator._address import EXAMPLES, Address
from coordinator.backend import Backend


def open_backend(address: Address) -> Backend:
    """Check the address and make its back end, without any I/O to the store."""
    known = entry_points(group="coordinator.backends")
    # A SQLAlchemy URL may name its driver, as in postgresql+psycopg://.
    scheme = address.scheme if address.scheme in known.names else address.scheme.partition("+")[0]
    if scheme not in known.names:
        raise address.error(
            f"no back end handles {address.scheme}:// (installed: "
            f"{', '.join(sorted(known.names))}); {EXAMPLES}"
        )
    backend: Backend = known[scheme].load()(address)
    return backend

"""The interface for code that may block."""

from contextlib import suppress
from typing import Self

from coordinator._api.coordinators import BaseCoordinator
from coordinator._api.elections import BaseElection, BaseObserver
from coordinator._api.sync_handles import State, StateView, Term
from coordinator._model import Duration, Leader, check_election
from coordinator._runtime.signals import stopping_on_signals
from coordinator._runtime.threads import Closed


class Observer(BaseObserver):
    """A view of an election that never stands in it."""

    def leader(self) -> Leader | None:
        """Ask the store who holds the head of the queue. Raises `Unavailable` after one TTL."""
        return self._client.runtime.run(self._engine.leader(self._name))

    @property
    def state(self) -> StateView:
        """The election's state, read-only. A leader writes it through `term.state`."""
        return StateView(self._state_core())


class Election(BaseElection, Observer):
    """This node's candidacy in one election."""

    @property
    def term(self) -> Term | None:
        """The current term, if this node leads."""
        term = self._active_term()
        return Term(self._client, term) if term else None

    def wait(self, timeout: Duration | None = None) -> Term:
        """Block until this node leads.

        Raises `TimeoutError`, or `NotLeader` if it stops standing.
        """
        return Term(self._client, self._client.runtime.run(self._wait(timeout)))

    def resign(self) -> None:
        """If this node leads: drain, end the term, and rejoin at the back."""
        with suppress(Closed):
            self._client.runtime.run(self._resign())

    def leave(self) -> None:
        """Drain if this node leads, and stand no more."""
        with suppress(Closed):
            self._client.runtime.run(self._leave())


class Coordinator(BaseCoordinator[Election]):
    """One node's connection to a store, with one lease for all of its elections."""

    _election_type = Election

    @property
    def state(self) -> State:
        """JSON values shared by the whole namespace. Any node may write them: there is no fence."""
        return State(self._state_core())

    def observe(self, name: str) -> Observer:
        """Look at an election without standing in it."""
        return Observer(self, check_election(name))

    def start(self) -> None:
        """Begin standing, in the background. It does not wait for the store.

        While the store is down the node follows, and keeps trying. `with co:` starts and stops.
        """
        self._start()

    def stop(self) -> None:
        """Drain, resign from every election and release the lease. It cannot be started again.

        A process that exits without it looks crashed.
        """
        if self._must_wait_to_stop():
            with suppress(Closed):
                self._runtime.run(self._stop())
            self._runtime.close()

    def run(self) -> None:
        """Start, and stop on SIGTERM or Ctrl-C. A second signal cuts the drain short.

        No other method installs signal handlers.
        """
        with stopping_on_signals(self._on_signal), self, suppress(Closed):
            self._runtime.run(self._engine.finished())

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

"""An operator's requests to a `Cluster`, whose store has no URL for `Admin` to open."""

from coordinator._election.control import with_pause
from coordinator._store import keys


class Controls:
    def __init__(self, cluster, election="e", task="t"):
        self._cluster, self._election, self._task = cluster, election, task
        self._co = cluster.coordinator("operator")
        self._asked = 0

    def ms(self, seconds=0):
        return round((self._cluster.now.timestamp() + seconds) * 1000)

    def read(self, key):
        return self._co._runtime.run(self._co._client.records.get(key)).body

    def edit(self, change, key=None):
        self._co._runtime.run(
            self._co._client.records.edit(key or keys.control(self._election), change)
        )
        self._cluster.advance()

    @property
    def ledger(self):
        return self.read(keys.ledger(self._election, self._task))

    def pause(self, seconds=None):
        ends = seconds and self.ms(seconds)
        self.edit(lambda old: with_pause(old, self._task, True, self.ms(), ends))

    def cancel(self):
        entry = self.ledger["open"][0]["entry"]
        named = {field: entry.get(field) for field in ("slot", "trigger", "started")}
        self.edit(lambda old: {**old, "cancels": {self._task: named}})

    def rerun(self, slot):
        self._asked += 1
        request = {"id": str(self._asked), "at": self.ms(), "slot": round(slot.timestamp() * 1000)}
        self.edit(lambda old: {**old, "reruns": {self._task: request}})

    def cordon(self, *nodes):
        self.edit(lambda _: {"nodes": {node: {} for node in nodes}}, keys.CORDONS)

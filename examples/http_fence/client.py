"""A fence of your own, for the HTTP service next to this file, and a task that writes through it.

python client.py sqlite:///coordinator.db http://127.0.0.1:8080
"""

import json
import sys
from dataclasses import asdict
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

from coordinator import Coordinator, StaleToken, Unavailable
from coordinator.fences import Stamp


class Documents:
    def __init__(self, url):
        self.url = url

    # These two methods are the whole of the `Fence` protocol.

    def raise_to(self, stamp, timeout):
        return Stamp(**self._put("/fence/raise", stamp, b"", timeout))

    def adopt(self, stamp, timeout):
        return Stamp(**self._put("/fence/adopt", stamp, b"", timeout))

    def write(self, term, name, body):
        self._put(f"/documents/{quote(name)}", term.stamp, body, timeout=10)

    def _put(self, path, stamp, body, timeout):
        headers = {f"Fencing-{field}": str(value) for field, value in asdict(stamp).items()}
        request = Request(self.url + path, body, headers, method="PUT")
        try:
            with urlopen(request, timeout=timeout) as response:
                return json.load(response)
        except HTTPError as error:
            if error.code == 409:
                raise StaleToken(f"{self.url} refused token {stamp.token}") from None
            raise
        except OSError as error:
            raise Unavailable(f"{self.url} is unavailable: {error}") from None


if __name__ == "__main__":
    store, service = sys.argv[1:]
    documents = Documents(service)
    co = Coordinator(store)

    @co.election("reports", fences=[documents]).task(every="1s")
    def report(run):
        documents.write(run.term, "latest", f"written under token {run.token}".encode())

    co.run()

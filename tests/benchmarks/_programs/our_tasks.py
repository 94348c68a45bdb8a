"""URL COUNT EVERY: run empty tasks. Each line of input asks for a report since the last one."""

import json
import sys
import time

from coordinator import Coordinator

url, count, every = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
co = Coordinator(url, drain=0)
election = co.election("e")
recorded, lateness = 0, []


def job(run):
    lateness.append(time.time() - run.scheduled_at.timestamp())


def listen(event, fields):
    """A run's end is announced only once the store has it."""
    global recorded
    recorded += event == "run ended" and fields["outcome"] == "succeeded"


for index in range(count):
    election.task(every=every, name=f"t{index}")(job)
co._client.events.listeners.append(listen)
with co:
    while recorded < count:
        time.sleep(0.05)
    print("ready", flush=True)
    for _ in sys.stdin:
        print(
            json.dumps({"at": time.monotonic(), "runs": recorded, "lateness": lateness}), flush=True
        )
        lateness = []

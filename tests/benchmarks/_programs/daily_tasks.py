"""URL COUNT: stand with that many daily tasks, which are spread over the minutes of the day."""

import sys

from coordinator import Coordinator

url, count = sys.argv[1], int(sys.argv[2])
co = Coordinator(url, ttl=60, drain=0)
election = co.election("e")
for index in range(count):
    election.task(cron=f"{index % 60} {index // 60 % 24} * * *", name=f"t{index}")(lambda run: None)
with co:
    sys.stdin.read()

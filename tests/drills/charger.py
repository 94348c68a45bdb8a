"""A light service to drill: each run posts its key to $GATEWAY_URL, which charges for every post.

Of the drill's variables it reads only COORDINATOR_URL, and it leaves a daemon behind. Its argument
is its task's interval, or `never` for no task, or `post` to make one post as a crontab's command.
With `only-once` after the interval, runs that find the file `charges` filled only read.
"""

import os
import socket
import subprocess
import sys
from urllib.parse import urlsplit


def post(key, method="POST"):
    gateway = urlsplit(os.environ["GATEWAY_URL"])
    head = f"{method} /charges/card-4242?pin=9911 HTTP/1.1\r\n"
    with socket.create_connection((gateway.hostname, gateway.port)) as line:
        line.sendall(f"{head}Content-Length: {len(key)}\r\n\r\n{key}".encode())
        line.recv(1000)


if __name__ == "__main__":
    if sys.argv[1] == "post":
        sys.exit(post(os.environ["COORDINATOR_RUN_KEY"]))

    from coordinator import Coordinator

    subprocess.run("setsid sleep 600 &", shell=True)
    print("charging at", os.environ["GATEWAY_URL"])
    co = Coordinator(os.environ["COORDINATOR_URL"], node="same-host", ttl=2)
    election = co.election("charges")
    if sys.argv[2:] == ["only-once"]:
        election.task(name="charge", every=sys.argv[1])(
            lambda run: post(run.key, "GET" if os.path.getsize("charges") else "POST")
        )
    elif sys.argv[1] != "never":
        election.task(name="charge", every=sys.argv[1])(lambda run: post(run.key))
    co.run()

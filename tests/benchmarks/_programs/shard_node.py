"""URL TTL COUNT: a node that takes shards, and says when each term begins and ends."""

import os
import sys
import time

from coordinator import Coordinator


def reporter(word, index):
    return lambda term: os.write(1, f"{word} {index} {time.monotonic()}\n".encode())


co = Coordinator(sys.argv[1], ttl=sys.argv[2])
for index, shard in enumerate(co.shards("work", int(sys.argv[3]))):
    shard.on_elected(reporter("began", index))
    shard.on_deposed(reporter("ended", index))
co.run()

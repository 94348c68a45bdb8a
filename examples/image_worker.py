"""The leader finds new images, and every node makes thumbnails of them: each exactly once.

Run several copies on a folder that they share, and drop binary PGM files into it:

    export COORDINATOR_URL=etcd://localhost:2379/images DATABASE_URL=postgresql://localhost/images
    python examples/image_worker.py inbox/

For one host, use sqlite:///coordinator.db and sqlite:///images.db. PGM needs no library to read;
a real service would call Pillow in `shrink`.
"""

import logging
import os
import re
import sys
import threading
from pathlib import Path

from sqlalchemy import Column, LargeBinary, MetaData, Table, Text, select

from coordinator import Coordinator, Unavailable
from coordinator.fences import SqlFence
from coordinator.queue import SqlQueue

SIDE = 64
images = Table(
    "image", MetaData(), Column("name", Text, primary_key=True), Column("thumbnail", LargeBinary)
)


def shrink(image):
    header = re.match(rb"P5\s+(\d+)\s+(\d+)\s+255\s", image)
    if not header:
        raise ValueError("not an 8-bit binary PGM image")
    width, height, pixels = int(header[1]), int(header[2]), image[header.end() :]
    step = -(-max(width, height) // SIDE)
    rows = [pixels[y * width : (y + 1) * width : step] for y in range(0, height, step)]
    return b"P5 %d %d 255\n" % (len(rows[0]), len(rows)) + b"".join(rows)


def main(inbox):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    database = SqlFence(os.environ["DATABASE_URL"])
    queue = SqlQueue(os.environ["DATABASE_URL"], "thumbnails", visibility=10, attempts=3)
    co = Coordinator(os.environ["COORDINATOR_URL"])

    @co.election("images", fences=[database]).task(every="1s")
    def scan(run):
        # An image's row and its message commit together, and only for the current leader.
        with database.transaction(run) as tx:
            images.create(tx, checkfirst=True)
            known = set(tx.scalars(select(images.c.name)))
            for name in sorted({path.name for path in inbox.glob("*.pgm")} - known):
                tx.execute(images.insert().values(name=name))
                queue.send({"name": name}, tx=tx)

    def make_thumbnail(message):
        name = message.body["name"]
        thumbnail = shrink((inbox / name).read_bytes())  # Slow work comes before the transaction.
        with message.transaction() as tx:
            tx.execute(images.update().where(images.c.name == name).values(thumbnail=thumbnail))
        print(f"made a thumbnail of {name}", flush=True)

    stopping = threading.Event()

    def work():
        while not stopping.is_set():
            try:
                queue.handle(make_thumbnail, wait=1)
            except Unavailable as error:
                logging.warning("%s", error)
                stopping.wait(1)

    worker = threading.Thread(target=work)
    worker.start()
    try:
        co.run()
    finally:
        stopping.set()
        worker.join()


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    main(Path(sys.argv[1]))

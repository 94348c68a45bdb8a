"""An HTTP document store that refuses the writes of a replaced leader.

    python service.py documents.db 8080

Every PUT carries the writer's term in `Fencing-*` headers. The check and the write are one database
transaction, and the fence is as durable as the documents. A real service would also ask who is
calling: a token orders writers, and does not authenticate them.
"""

import json
import sqlite3
import sys
from contextlib import closing
from dataclasses import asdict, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from coordinator.fences import Stamp

SCHEMA = """
CREATE TABLE IF NOT EXISTS fences (
    namespace, election, origin, token, term, PRIMARY KEY (namespace, election));
CREATE TABLE IF NOT EXISTS documents (path PRIMARY KEY, body);
"""
MAX_BODY = 1024 * 1024


def write(db, path, stamp, body):
    """Return the status, and the stamp that the fence holds afterwards."""
    row = db.execute(
        "SELECT * FROM fences WHERE namespace = ? AND election = ?",
        (stamp.namespace, stamp.election),
    ).fetchone()
    stored = Stamp(*row) if row else None

    if path.startswith("/documents/"):
        if stamp != stored:
            return 409, stored
        db.execute("REPLACE INTO documents VALUES (?, ?)", (path, body))
        return 200, stored
    if path == "/fence/raise":
        stored = stamp if stamp.may_replace(stored) else stored
    elif path == "/fence/adopt":
        stored = replace(stamp, token=max(stamp.token, stored.token if stored else 0))
    else:
        return 404, None
    db.execute(
        "REPLACE INTO fences VALUES (:namespace, :election, :origin, :token, :term)", asdict(stored)
    )
    return 200, stored


class Handler(BaseHTTPRequestHandler):
    timeout = 30

    def do_PUT(self):
        fields = ("namespace", "election", "origin", "token", "term")
        given = {field: self.headers.get(f"Fencing-{field}", "") for field in fields}
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > MAX_BODY:
            return self.send_error(413, f"send a body of up to {MAX_BODY} bytes")
        # Read it before taking the lock, or a client frozen in mid-request would block the next.
        body = self.rfile.read(int(length))
        if len(body) < int(length):
            return self.send_error(400, "the body was cut short")
        if not all(given.values()) or not given["token"].isdecimal() or int(given["token"]) >> 63:
            return self.send_error(428, "send Fencing-Token and the other Fencing headers")
        stamp = Stamp(**given | {"token": int(given["token"])})
        with closing(sqlite3.connect(self.server.database)) as db, db:
            db.execute("BEGIN IMMEDIATE")
            status, stored = write(db, self.path, stamp, body)
        self.reply(status, json.dumps(stored and asdict(stored)).encode())

    def do_GET(self):
        with closing(sqlite3.connect(self.server.database)) as db:
            row = db.execute("SELECT body FROM documents WHERE path = ?", (self.path,)).fetchone()
        self.reply(200 if row else 404, row[0] if row else b"")

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/octet-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    database, port = sys.argv[1:]
    with closing(sqlite3.connect(database)) as db:
        db.executescript(SCHEMA)
    with ThreadingHTTPServer(("127.0.0.1", int(port)), Handler) as server:
        server.database = database
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()

"""What a request asks for, in words that are safe to show: no password, and no value.

Drivers such as PyMySQL put values into a statement's text, so only what is surely not a value is
kept, and the text is cut at the first thing that two databases might read differently.
"""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

StatementKind: TypeAlias = Literal[
    "setup", "begin", "commit", "rollback", "fence", "step", "write", "other", "unknown"
]
"""'setup' changes no data, as a login. 'fence' and 'step' are this library's own statements."""

MAX_READ, MAX_SHOWN, _SHOWN_OF_OURS = 8192, 240, 60
_TOKEN = re.compile(
    r"""(?P<blank> \s+ | /\*[^'"`!*]*\*/ | --[ ][^\n'"`]*\n )
      | (?P<value> [BbEeNnXx]?'(?:[^'\\]|'')*' | \$\d+ | [-+]?\.?\d[\w.]*(?:(?<=[eE])[-+]\d+)?
                 | (?i:true|false|null)\b )
      | (?P<quoted> "[A-Za-z_]\w*" )
      | (?P<kept> (?i:(?:is\s+not|is)\s+null)\b | [A-Za-z_]\w* | `\w+`
                | (?!--|/\*)[-+*/(),.;:=<>!|&%?@~^\[\]] )""",
    re.VERBOSE | re.ASCII,
)
_WRITES = ("INSERT", "UPDATE", "DELETE", "MERGE", "REPLACE", "CALL")
_SHOWN_IN_FULL = (*_WRITES, "SELECT", "WITH")
# The rest of these may hold a secret with no quotes around it.
_VERB_ONLY: dict[str, StatementKind] = {
    **dict.fromkeys(("BEGIN", "START"), "begin"),
    **dict.fromkeys(("COMMIT", "END"), "commit"),
    **dict.fromkeys(("COPY", "TRUNCATE"), "write"),
    **dict.fromkeys(("SET", "SHOW", "SAVEPOINT", "RELEASE", "DEALLOCATE", "LOCK"), "other"),
    **dict.fromkeys(("CREATE", "ALTER", "DROP", "DO", "EXECUTE"), "other"),
    **dict.fromkeys(("DECLARE", "FETCH", "CLOSE", "RESET", "DISCARD", "NOTIFY"), "other"),
    "ROLLBACK": "rollback",
}


@dataclass(frozen=True, slots=True)
class Statement:
    kind: StatementKind
    text: str = ""


SETUP, UNKNOWN = Statement("setup"), Statement("unknown")


def of_sql(raw: bytes, *, quotes_names: bool) -> list[Statement]:
    """`quotes_names` says that double quotes surely hold a name. In MySQL they may hold a value."""
    if re.fullmatch(rb"(?i)SET AUTOCOMMIT ?= ?0", raw):
        return [Statement("begin", "SET AUTOCOMMIT")]
    parts = _masked(raw[:MAX_READ].decode(errors="replace"), quotes_names).split(";")
    return [_classified(part.strip()) for part in parts if part.strip()] or [SETUP]


def _masked(sql: str, quotes_names: bool) -> str:
    kept, at = [], 0
    while token := _TOKEN.match(sql, at):
        if token.lastgroup == "blank":
            kept.append(" ")
        elif token.lastgroup == "kept" or (token.lastgroup == "quoted" and quotes_names):
            kept.append(token[0])
        else:
            kept.append("?")
        at = token.end()
    text = " ".join("".join(kept).split()) + " ..." * (at < len(sql))
    # A statement is then the same whatever the number of its rows.
    text = re.sub(r"(\([^()]*\))(?: ?, ?\1)+", r"\1, ...", text)
    return re.sub(r"(?i)\bIN ?\(\?[?, ]*\)", "IN (?)", text)


def _classified(text: str) -> Statement:
    verb = re.split(r"\W", text.lstrip("( "), maxsplit=1)[0].upper()
    if re.match(r"(?i)ROLLBACK TO\b", text):
        return Statement("other", "ROLLBACK TO SAVEPOINT")
    if verb not in _SHOWN_IN_FULL:
        return Statement(_VERB_ONLY[verb], verb) if verb in _VERB_ONLY else UNKNOWN
    kind: StatementKind = "other"
    if re.search(r"\bcoordinator_(step|once)", text):
        kind = "step"
    elif re.search(r"\bcoordinator_(enter|fence|run)", text):
        kind = "fence"
    elif verb in _WRITES or (verb == "WITH" and re.search(rf"(?i)\b({'|'.join(_WRITES)}) ", text)):
        kind = "write"
    limit = _SHOWN_OF_OURS if kind in ("step", "fence") else MAX_SHOWN
    return Statement(kind, text[:limit] + " ..." * (len(text) > limit))

"""Taking secrets out of text that is about to be stored."""

import re
from collections.abc import Iterable

MASK = "***"
LONGEST_SECRET = 1024
"""Where text is cut before it is masked, this much beside the cut may be part of a secret."""

_IN_URL = re.compile(r"(://[^\s:/@]{0,200}:)[^\s/]{1,500}(?=@)|(?i:([?&]\w{0,30}password=)[^\s&]+)")
_VALUE = r"""(?:"[^"]*"?|'[^']*'?|[^\s"']+)+"""
_NAME = r"(?:pass(?:word|wd|phrase)?|pwd|secret|token|key)"
_IN_COMMAND = re.compile(
    rf"(?i:({_NAME}=|--[\w-]{{0,30}}{_NAME}\s+))(?!\"?\$){_VALUE}"  # PGPASSWORD=x, --api-key x
    rf"|(\s(?:-u|--user)[\s=]*[\"']?[\w.@-]{{1,100}}:){_VALUE}"  # curl -u user:x
    rf"|(\b(?:mysql|mariadb)[^|;&]{{0,200}}?\s-p|\bredis-cli[^|;&]{{0,200}}?\s-a\s+){_VALUE}"
    r"""|(?i:(\bbearer\s+|\bbasic\s+(?=\S{12})|-(?:key|token):\s*))[^\s"'$]+"""  # In a header
    r"""|(https?://[^\s"']{1,300}?/)[\w-]{20}[^\s"']*"""  # A ping's or a webhook's URL
)
_SECRET_VARIABLE = re.compile(rf".*{_NAME}", re.IGNORECASE)


def mask(text: str, secrets: Iterable[str]) -> str:
    """Without these secrets, or the password of any URL."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _IN_URL.sub(_keep_prefix, text)


def mask_command(text: str, secrets: Iterable[str]) -> str:
    """Also without whatever stands where a command line usually has a password."""
    return _IN_COMMAND.sub(_keep_prefix, mask(text, secrets))


def is_secret(variable: str, value: str) -> bool:
    """Going by its name. A value as short as "1" would mask much that is no secret."""
    return len(value) >= 4 and _SECRET_VARIABLE.fullmatch(variable) is not None


def _keep_prefix(found: re.Match[str]) -> str:
    return "".join(filter(None, found.groups())) + MASK

"""The TLS and login options that every store's URL takes."""

import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from coordinator import ConfigError
from coordinator.backend import Address

OPTIONS = ("tls", "ca", "cert", "key", "verify_hostname", "password_file")
"""For `Address.allow`. `Address.password` reads the last."""


def password_without_user(address: Address) -> bool:
    """A store that logs in by name would ignore that password, and connect as nobody."""
    return not address.user and bool(re.search("@|[?&]password(_file)?=", address.url))


@dataclass(frozen=True, slots=True)
class Tls:
    """The server's certificate is always checked: against `ca`, or else the system's roots."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    """None if `cert` holds the key too."""
    verify_hostname: bool = True

    @classmethod
    def of(cls, address: Address, *, implied: bool = False) -> "Tls | None":
        """Read a URL's options, without I/O. None means plain text.

        Any of the options implies TLS, so that none is ever silently ignored.
        """
        files = {name: address.options.get(name) for name in ("ca", "cert", "key")}
        for name, path in files.items():
            if path == "":
                raise address.error(f"{name}= is empty; give the path of a PEM file")
        if files["key"] and not files["cert"]:
            raise address.error("key= needs cert=, the certificate that the key belongs to")
        implied = implied or any(files.values()) or "verify_hostname" in address.options
        if address.flag("tls", implied):
            return cls(**files, verify_hostname=address.flag("verify_hostname", True))
        if implied:
            raise address.error("tls=false contradicts the rest of it, which asks for TLS")
        return None

    def context(self) -> ssl.SSLContext:
        """Load the files, or say which is wrong. This blocks.

        Ask at every connection, so that a renewed certificate needs no restart.
        """
        for name, path in (("ca", self.ca), ("cert", self.cert), ("key", self.key)):
            try:
                if path:
                    Path(path).open("rb").close()
            except (OSError, ValueError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                raise ConfigError(f"cannot read {name} file {path!r}: {reason}") from None
        try:
            context = ssl.create_default_context(cafile=self.ca)
        except ssl.SSLError:
            raise ConfigError(f"ca file {self.ca!r} holds no certificate in PEM form") from None
        context.check_hostname = self.verify_hostname
        if self.cert:
            try:
                # Without a password here, OpenSSL would ask for one on the terminal.
                context.load_cert_chain(self.cert, self.key, password="")
            except ssl.SSLError:
                raise ConfigError(
                    f"cannot use cert file {self.cert!r} with the key in {self.key or self.cert!r}"
                    ": give a certificate and its own unencrypted key, in PEM form"
                ) from None
        return context


def refusal(error: ssl.SSLError) -> str | None:
    """What a person must mend, if a handshake failed for a reason that retries will not cure."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its certificate was not accepted ({error.verify_message.rstrip('.')}): check ca= "
            "and that the URL's host is one that the certificate names"
        )
    reason = getattr(error, "reason", None) or ""
    if "ALERT" in reason and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason):
        return "it wants a client certificate that it trusts: check cert= and key="
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it does not speak TLS on that port: check the port, or drop the TLS options"
    return None

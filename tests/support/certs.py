"""A throwaway certificate authority, made with the openssl command."""

import ipaddress
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Identity:
    """PEM files. `both` is the key and then the certificate, which is how Java reads them."""

    cert: Path
    key: Path
    both: Path


class Authority:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._root = self._make(
            f"authority {secrets.token_hex(4)}",
            "basicConstraints=critical,CA:TRUE",
            "keyUsage=critical,keyCertSign",
        )
        self.ca = self._root.cert

    def issue(self, name="server", hosts=("localhost", "127.0.0.1", "::1")):
        """A certificate with `name` as its common name, good for a server or a client."""
        extensions = ["basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth,clientAuth"]
        if hosts:
            extensions.append("subjectAltName=" + ",".join(map(_alt_name, hosts)))
        return self._make(name, *extensions, signer=self._root)

    def _make(self, name, *extensions, signer=None):
        stem = self.folder / secrets.token_hex(4)
        made = Identity(*(stem.with_suffix(end) for end in (".crt", ".key", ".pem")))
        command = ["openssl", "req", "-x509", "-config", "/dev/null", "-nodes", "-days", "2"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        command += ["-subj", f"/CN={name}", "-keyout", made.key, "-out", made.cert]
        for extension in (*extensions, "subjectKeyIdentifier=hash", "authorityKeyIdentifier=keyid"):
            command += ["-addext", extension]
        if signer:
            command += ["-CA", signer.cert, "-CAkey", signer.key]
        subprocess.run(command, check=True, capture_output=True)
        made.both.write_bytes(made.key.read_bytes() + made.cert.read_bytes())
        return made


def _alt_name(host):
    try:
        return f"IP:{ipaddress.ip_address(host)}"
    except ValueError:
        return f"DNS:{host}"

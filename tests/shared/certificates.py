"""Certificates made as docs/security.md makes them."""

import subprocess

_NEW = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"


def make_certificates(folder):
    """A new authority, and a certificate for the name `paceline`. Returns their environment."""
    folder.mkdir(exist_ok=True)
    for rest in (
        "-subj /CN=paceline-ca -keyout ca.key -out ca.pem",
        "-subj /CN=paceline -keyout node.key -out node.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=DNS:paceline -addext basicConstraints=CA:FALSE",
    ):
        command = f"{_NEW} {rest}".split()
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=60)
    return {
        "PACELINE_TLS_CA": str(folder / "ca.pem"),
        "PACELINE_TLS_CERT": str(folder / "node.pem"),
        "PACELINE_TLS_KEY": str(folder / "node.key"),
        "PACELINE_TLS_NAME": "paceline",
    }

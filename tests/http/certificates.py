"""Makes certificates for loopback with the openssl program."""

import subprocess


def make_certificate(folder, name):
    """Return the files of a self-signed certificate and of its key."""
    certificate, key = str(folder / f"{name}.pem"), str(folder / f"{name}.key")
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [*words.split(), *names, "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    return certificate, key

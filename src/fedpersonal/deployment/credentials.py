"""TLS certificates for a SuperLink, and the keys by which it knows its nodes."""

import ipaddress
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
    load_ssh_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedpersonal.errors import BadInputError
from fedpersonal.storage import replace_file

AUTHORITY, AUTHORITY_KEY = "ca.crt", "ca.key"
SERVER_CERTIFICATE, SERVER_KEY, NODE_KEY = "server.crt", "server.key", "node.key"
VALID_DAYS, AUTHORITY_DAYS = 825, 3650

PrivateKey = ec.EllipticCurvePrivateKey


def write_certificates(folder: Path, host: str) -> None:
    """The authority's own key is thrown away, so that nobody can sign for another server."""
    signer = _new_key()
    _write_server(folder, host, _write_authority(folder, signer), signer)


def renew_certificate(folder: Path, host: str) -> str:
    """By an authority that the folder keeps, whose certificate this returns."""
    path, key = folder / AUTHORITY, folder / AUTHORITY_KEY
    if not path.exists():
        replace_file(key, _pem(signer := _new_key()), private=True)
        _write_authority(folder, signer)
    remedy = f"delete {path}, start again, and send each site its invitation anew"
    try:
        authority = x509.load_pem_x509_certificate(path.read_bytes())
        kept = load_pem_private_key(key.read_bytes(), None)
    except (ValueError, FileNotFoundError):
        raise BadInputError(f"{path} or its key is damaged; {remedy}") from None
    assert isinstance(kept, PrivateKey)
    check_dates(path, remedy)
    _write_server(folder, host, authority, kept)
    return path.read_text()


def check_dates(path: Path, remedy: str) -> None:
    certificate, now = x509.load_pem_x509_certificate(path.read_bytes()), datetime.now(UTC)
    first, last = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not first <= now <= last:
        raise BadInputError(
            f"{path} is valid from {first:%F} to {last:%F}, and this machine's date is {now:%F}; "
            f"set the clock if that is wrong, or else {remedy}"
        )


def certified_hosts(path: Path) -> list[str]:
    extensions = x509.load_pem_x509_certificate(path.read_bytes()).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return [str(name.value) for name in names]


def write_node_key(path: Path) -> bytes:
    """Returns the public key. Both are in OpenSSH's format, as Flower wants them."""
    key = _new_key()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    replace_file(path, private, private=True)
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)


def read_node_key(path: Path, remedy: str) -> PrivateKey:
    try:
        if isinstance(key := load_ssh_private_key(path.read_bytes(), None), PrivateKey):
            return key
    except (ValueError, FileNotFoundError):
        pass
    raise BadInputError(f"{path} is missing or damaged; {remedy}")


def checked_key(load: Callable[[bytes], object], content: bytes) -> ec.EllipticCurvePublicKey:
    try:
        if isinstance(key := load(content), ec.EllipticCurvePublicKey):
            return key
    except (ValueError, UnsupportedAlgorithm):
        pass
    raise BadInputError("it is not a public ECDSA key")


def _write_authority(folder: Path, signer: PrivateKey) -> x509.Certificate:
    name = _name("fedpersonal authority")
    usages = dict.fromkeys(
        ["content_commitment", "key_encipherment", "data_encipherment", "key_agreement"], False
    )
    may_sign = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
        **usages,
    )
    authority = (
        _certificate(name, name, signer, is_authority=True)
        .add_extension(may_sign, critical=True)
        .sign(signer, hashes.SHA384())
    )
    replace_file(folder / AUTHORITY, authority.public_bytes(Encoding.PEM))
    return authority


def _write_server(folder: Path, host: str, authority: x509.Certificate, signer: PrivateKey) -> None:
    key = _new_key()
    names = [_subject(name) for name in dict.fromkeys([host, "127.0.0.1", "localhost"])]
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    certificate = (
        _certificate(_name("fedpersonal server"), authority.subject, key, is_authority=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(signed_by, critical=False)
        .sign(signer, hashes.SHA384())
    )
    replace_file(folder / SERVER_KEY, _pem(key), private=True)
    replace_file(folder / SERVER_CERTIFICATE, certificate.public_bytes(Encoding.PEM))


def _pem(key: PrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _subject(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _certificate(
    subject: x509.Name, issuer: x509.Name, key: PrivateKey, is_authority: bool
) -> x509.CertificateBuilder:
    now, public = datetime.now(UTC), key.public_key()
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(public)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # clocks differ
        .not_valid_after(now + timedelta(days=AUTHORITY_DAYS if is_authority else VALID_DAYS))
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
    )

"""Invitations, and the server's list of who may connect."""

import hmac
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from itertools import count
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, Field, JsonValue

from fedpersonal.deployment.files import CONNECTION, Stored
from fedpersonal.errors import BadInputError
from fedpersonal.records import INVITATIONS as INVITATIONS

VERSION = metadata.version("fedpersonal")
PublicSettings = dict[str, JsonValue]


class Invitation(Stored):
    """`authority` is the certificate by which the site knows the server."""

    version: str = VERSION
    site: str
    address: str = Field(pattern=r"^[A-Za-z0-9.-]+:\d{1,5}$")
    settings: PublicSettings = {}
    secret: str = Field(repr=False)
    authority: str


def read_invitation(path: Path) -> Invitation:
    remedy = "ask the organizer for your site's invitation"
    if path.suffix.lower() != ".json":
        remedy = f"give the invitation first and the data second, or {remedy}"
    return Invitation.read(path, remedy)


def invitation_path(folder: Path, site: str) -> Path:
    return folder / INVITATIONS / f"{site}.json"


def check_names(sites: Sequence[str]) -> None:
    """They name files, perhaps on a system that ignores case."""
    for name in sites or [""]:
        if not re.fullmatch(r"\w[\w .-]{0,59}(?<![ .])", name):
            raise BadInputError(
                f"{name!r} cannot name a site: use up to 60 letters, digits, spaces, - _ and ."
            )
    if len({name.casefold() for name in sites}) < len(sites):
        raise BadInputError(f"two sites have the same name: {', '.join(sites)}")


class Site(BaseModel):
    """One without a secret was registered by its key, and has no invitation."""

    secret: str = ""
    key: str = ""


class _Listed(Stored):
    sites: dict[str, Site] = {}


class Sites:
    """The file is read at each use, because other commands change it while the server runs."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / CONNECTION / "sites.json"

    def read(self) -> dict[str, Site]:
        if not self._path.exists():
            return {}
        return _Listed.read(self._path, "delete it, and invite or register the sites again").sites

    @contextmanager
    def _changing(self) -> Iterator[dict[str, Site]]:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(f"{self._path}.lock"):
            yield (sites := self.read())
            _Listed(sites=sites).write(self._path)

    def invite(
        self, names: Sequence[str], address: str, authority: str, settings: PublicSettings
    ) -> None:
        """A site that was invited before keeps its secret and its key."""
        with self._changing() as sites:
            for name in names:
                sites.setdefault(name, Site(secret=secrets.token_urlsafe()))
        for name in names:
            secret = sites[name].secret
            Invitation(
                site=name, address=address, settings=settings, secret=secret, authority=authority
            ).write(invitation_path(self._folder, name))

    def reissue(self, name: str) -> Path:
        """The site's old invitation and key stop working."""
        if name not in (invited := [n for n, site in self.read().items() if site.secret]):
            others = ", ".join(invited) or "none"
            raise BadInputError(f"{self._folder} has invited no site {name!r}; it has {others}")
        path = invitation_path(self._folder, name)
        invitation = Invitation.read(path, "start the organizer again, which writes it")
        with self._changing() as sites:
            sites[name] = Site(secret=secrets.token_urlsafe())
        invitation.model_copy(update={"secret": sites[name].secret}).write(path)
        return path

    def register(self, name: str, key: str, replaces: bool = True) -> str:
        """The name that the key has now. Unless it `replaces` a namesake, it gets a number."""
        with self._changing() as sites:
            if replaces:
                sites.pop(name, None)
            if known := [other for other, site in sites.items() if site.key == key]:
                return known[0]
            if name in sites:
                name = next(own for n in count(2) if (own := f"{name} ({n})") not in sites)
            sites[name] = Site(key=key)
        return name

    def remove(self, name: str) -> None:
        with self._changing() as sites:
            sites.pop(name, None)

    def check(self, name: str, secret: str, key: str) -> None:
        _check(self.read(), name, secret, key)

    def bind(self, name: str, secret: str, key: str) -> None:
        """To the first key that comes. It is on disk before this returns."""
        with self._changing() as sites:
            _check(sites, name, secret, key)
            sites[name].key = key


def _check(sites: dict[str, Site], name: str, secret: str, key: str) -> None:
    site = sites.get(name, Site())
    if not site.secret or not hmac.compare_digest(site.secret.encode(), secret.encode()):
        raise BadInputError(
            "the organizer does not know this invitation, or has replaced it; ask for a new one"
        )
    if site.key not in ("", key):
        raise BadInputError(
            f"another key has used the invitation of {name}; join from the folder that used it "
            "first, or ask the organizer for a new one, which `fedpersonal invite` writes"
        )
    _check_unused(sites, name, key)


def _check_unused(sites: dict[str, Site], name: str, key: str) -> None:
    if any(site.key == key for other, site in sites.items() if other != name):
        raise BadInputError(f"the key of {name} is another site's; give each its own folder")

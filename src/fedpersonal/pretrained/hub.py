"""From a name such as `hf:facebook/dinov2-small` to a folder of files, and loading from it."""

import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from fedpersonal.errors import BadInputError, describe
from fedpersonal.extras import import_extra
from fedpersonal.registry import check_allowed

PREFIX = "hf:"
IMAGE_PROCESSOR, POOLING = "preprocessor_config.json", "1_Pooling/config.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
# A processor of several parts, as CLIP has, is saved with its image processor inside this file.
PROCESSOR = "processor_config.json"
TOKENIZER = "tokenizer*", "vocab.*", "spiece.model", "sentencepiece.bpe.model"
WEIGHTS = "model*.safetensors"
# All that is downloaded: no code, no pickle, and no second copy of the weights.
FILES = (
    *("config.json", WEIGHTS, "model.safetensors.index.json", IMAGE_PROCESSOR, PROCESSOR),
    *(*TOKENIZER, "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *(POOLING, SENTENCE_CONFIG),
)
_IMAGE_PROCESSORS = "transformers.models.auto.image_processing_auto"


class Snapshot(NamedTuple):
    """`revision` is the Hub's commit or, for someone's own folder, a hash of its files."""

    name: str
    folder: Path
    revision: str

    def settings(self, file: str) -> dict[str, Any]:
        """Those in one of its JSON files, which it may lack."""
        path = self.folder / file
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError):
            raise BadInputError(f"{path} is damaged: it is no JSON object") from None

    @property
    def reads_images(self) -> bool:
        nested = "image_processor" in self.settings(PROCESSOR)
        return nested or (self.folder / IMAGE_PROCESSOR).exists()


def full_name(name: str) -> str:
    """With the prefix, and with a folder's absolute path, which holds in any directory."""
    bare = name.strip().removeprefix(PREFIX).strip()
    if not bare:
        raise ValueError(f"name a model or a folder, as in {PREFIX}facebook/dinov2-small")
    is_folder = bare.startswith((".", "~", "/")) or Path(bare).is_dir()
    return PREFIX + (str(Path(bare).expanduser().absolute()) if is_folder else bare)


def check_loadable(name: str) -> None:
    check_allowed(name, "loads no pretrained model")


def locate(name: str, revision: str | None = None) -> Snapshot:
    """It asks the Hub only for a model that this machine lacks. A real node must allow `name`."""
    check_loadable(name)
    bare = name.removeprefix(PREFIX)
    if not Path(bare).is_absolute():
        return _from_hub(name, revision)
    if not (folder := Path(bare)).is_dir():
        raise BadInputError(f"{name}: there is no such folder")
    files = sorted(file for pattern in FILES for file in folder.glob(pattern) if file.is_file())
    found = _digest(folder, tuple((file, file.stat().st_ctime_ns) for file in files))
    if revision not in (None, found):
        raise BadInputError(
            f"{name}: its files have changed since the revision {revision}; restore them"
        )
    return _checked(Snapshot(name, folder, found))


@cache
def _digest(folder: Path, files: tuple[tuple[Path, int], ...]) -> str:
    digest = hashlib.sha256()
    for path, _ in files:
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        digest.update(path.relative_to(folder).as_posix().encode() + content)
    return digest.hexdigest()[:40]


@cache
def _from_hub(name: str, revision: str | None) -> Snapshot:
    hub = import_extra("huggingface_hub", "pretrained", f"`{name}`")
    repo, copy = name.removeprefix(PREFIX), None
    with suppress(Exception):  # the errors of the Hub's client have no other base
        options = {"revision": revision, "allow_patterns": FILES, "local_files_only": True}
        copy = Path(hub.snapshot_download(repo, **options))
        # `from_pretrained` leaves only the files that it read, and no list of the others. Without
        # its pooling's file, a model would give other embeddings under the same revision.
        hub.get_cached_repo_tree(repo, revision=copy.name)
        return _checked(Snapshot(name, copy, copy.name))
    _transformers(name)  # or the download would be in vain
    print(f"Downloading {name} to {hub.constants.HF_HUB_CACHE}", file=sys.stderr)
    try:
        commit = copy.name if copy else revision
        folder = Path(hub.snapshot_download(repo, revision=commit, allow_patterns=FILES))
    except Exception as error:
        cause = _cause(error, hub.errors, revision)
        remedy = f"To read a folder, give {PREFIX}./FOLDER"
        if copy:
            remedy = f"This machine's copy may lack files; to use it as it is, give {PREFIX}{copy}"
        raise BadInputError(f"{name} cannot be downloaded: {cause}. {remedy}") from None
    return _checked(Snapshot(name, folder, folder.name))


def _cause(error: Exception, errors: ModuleType, revision: str | None) -> str:
    causes = {
        errors.HFValidationError: "a model's name is OWNER/NAME, as in facebook/dinov2-small",
        errors.GatedRepoError: "its owner grants access on its page; then run `hf auth login`",
        errors.RepositoryNotFoundError: "the Hub has no public model of that name",
        errors.RevisionNotFoundError: f"it has no revision `{revision}`",
        errors.LocalEntryNotFoundError: "the Hub is out of reach, and this machine lacks the "
        + (f"revision `{revision}`" if revision else "model"),
    }
    return next((text for kind, text in causes.items() if isinstance(error, kind)), describe(error))


def _checked(snapshot: Snapshot) -> Snapshot:
    if not (snapshot.folder / "config.json").is_file():
        raise BadInputError(f"{snapshot.name} has no config.json, so it is no transformers model")
    if not any(snapshot.folder.glob(WEIGHTS)):
        raise BadInputError(
            f"{snapshot.name} has no model.safetensors. Weights in other formats can run code, and "
            "are never read; convert them with `save_pretrained`, and give that folder"
        )
    if not (snapshot.reads_images or any(any(snapshot.folder.glob(own)) for own in TOKENIZER)):
        raise BadInputError(
            f"{snapshot.name} has neither an image processor nor a tokenizer; save its own beside "
            "it with `save_pretrained`. A model of `timm` has none, and cannot be used"
        )
    return snapshot


def hub_variables() -> dict[str, str]:
    """For workers on this machine, which get another HOME and find every model downloaded."""
    hub = sys.modules.get("huggingface_hub.constants")
    return {"HF_HUB_CACHE": hub.HF_HUB_CACHE} if hub else {}


def _transformers(name: str) -> ModuleType:
    return import_extra("transformers", "pretrained", f"`{name}`")


def load_pretrained(snapshot: Snapshot, auto_class: str, **options: Any) -> Any:
    """`from_pretrained` of a class such as `AutoTokenizer`. It never runs the model's own code."""
    transformers = _transformers(snapshot.name)
    # The package's own name for this one asks for torchvision, which its PIL backend does not need.
    is_of_images = auto_class == "AutoImageProcessor"
    home = import_module(_IMAGE_PROCESSORS) if is_of_images else transformers
    if auto_class.startswith("AutoModel"):
        options = {"dtype": "float32"} | options | {"use_safetensors": True}
    try:
        with _quietly(transformers.utils.logging):
            return getattr(home, auto_class).from_pretrained(
                snapshot.folder, local_files_only=True, trust_remote_code=False, **options
            )
    except Exception as error:
        cause = describe(error)
        if "trust_remote_code" in str(error):
            cause = "it needs code of its own, which is never run"
        raise BadInputError(f"{snapshot.name} cannot be loaded: {cause}") from None


@contextmanager
def _quietly(logging: ModuleType) -> Iterator[None]:
    """Without a bar for reading a file, or a report on a head that is not wanted."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()

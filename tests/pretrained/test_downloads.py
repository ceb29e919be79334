"""The real client of the Hub, against a server on this machine that has one model."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from fedpersonal.errors import BadInputError
from fedpersonal.pretrained.encoders import load_encoder
from fedpersonal.pretrained.hub import POOLING, _from_hub, locate

REPO, COMMIT = "someone/tiny", "a1" * 20
NAME, API = f"hf:{REPO}", f"/api/models/{REPO}"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        self.server.asked.append(path)
        about = json.dumps({"id": REPO, "sha": COMMIT}).encode()
        tree = [{"type": "file", "path": n, "size": len(c), "oid": "0"} for n, c in files.items()]
        pages = {f"{API}/revision/main": about, f"{API}/tree/{COMMIT}": json.dumps(tree).encode()}
        for revision in ("main", COMMIT):
            pages |= {f"/{REPO}/resolve/{revision}/{name}": own for name, own in files.items()}
        body = pages.get(path, b"")
        self.send_response(200 if path in pages else 404)
        lacking = "Revision" if REPO in path else "Repo"
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in path else f"{lacking}NotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(texts, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        files = {file.name: file.read_bytes() for file in Path(texts[3:]).iterdir()}
        files |= {POOLING: b'{"pooling_mode_cls_token": true}'}
        server.files, server.asked = files | {"pytorch_model.bin": b"1", "own.py": b"2"}, []
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    _from_hub.cache_clear()


def test_a_model_is_downloaded_once_and_without_code_or_pickles(hub, capsys):
    snapshot = locate(NAME)
    assert snapshot.revision == COMMIT and f"Downloading {NAME}" in capsys.readouterr().err
    assert not [path for path in hub.asked if path.endswith((".bin", ".py"))]
    hub.asked.clear()
    _from_hub.cache_clear()
    assert locate(NAME) == locate(NAME, COMMIT) == snapshot and not hub.asked


def test_a_copy_that_another_program_left_is_completed(hub, monkeypatch):
    for file in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        folder = Path(huggingface_hub.hf_hub_download(REPO, file)).parent
    with monkeypatch.context() as offline, pytest.raises(BadInputError, match=f"give hf:{folder}"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        locate(NAME)
    assert load_encoder(NAME).pooling == "first"


def test_a_download_that_was_cut_short_goes_on(hub):
    shutil.rmtree((locate(NAME).folder / POOLING).parent)
    _from_hub.cache_clear()
    assert (locate(NAME).folder / POOLING).exists()


def test_a_model_with_only_pickled_weights_is_refused_without_fetching_them(hub):
    del hub.files["model.safetensors"]
    with pytest.raises(BadInputError, match=r"has no model\.safetensors"):
        locate(NAME)
    assert not [path for path in hub.asked if path.endswith(".bin")]


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("hf:someone/other", None, "the Hub has no public model of that name"),
        ("hf:someone/gated", None, "its owner grants access"),
        ("hf:https://example.org/someone/tiny", None, "a model's name is OWNER/NAME"),
        (NAME, "v9", "it has no revision `v9`"),
    ],
)
def test_a_failed_download_gives_its_cause(hub, name, revision, cause):
    with pytest.raises(BadInputError, match=f"cannot be downloaded: {cause}"):
        locate(name, revision)


def test_without_a_network_the_name_is_not_blamed(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(BadInputError, match="the Hub is out of reach"):
        locate(NAME)

"""Every download here comes from a server on the loopback interface that the test starts."""

import hashlib
import importlib.util
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import yaml
from torchvision.models.detection import SSD300_VGG16_Weights

import fastdet
from baselines.shipped import MMDET_CONFIGS
from fastdet.errors import FastdetError
from fastdet.interop import PUBLISHED, download
from fastdet.interop.published import Published


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()
        self.wfile.write(self.server.content[: self.server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves what `server.publish` is given as the short name "local"."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:

        def publish(content):
            server.content, server.name = content, f"local-{hashlib.sha256(content).hexdigest()[:8]}.pth"
            monkeypatch.setitem(PUBLISHED, "local", Published(f"http://127.0.0.1:{server.server_port}/{server.name}"))

        server.status, server.cut, server.requests, server.cache = 200, None, 0, tmp_path / "checkpoints"
        server.publish = publish
        publish(b"weights")
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_a_short_name_downloads_once_and_loads(server, torchvision_ssd):
    server.publish(torchvision_ssd[1].read_bytes())
    assert fastdet.load("local").class_names[:2] == ["person", "bicycle"]
    assert download("local") == server.cache / server.name
    assert server.requests == 1


@pytest.mark.parametrize("fault", ["changed", "cut short", "damaged in the cache"])
def test_a_file_without_the_hash_in_its_name_is_refused_and_fetched_again(server, fault):
    if fault == "damaged in the cache":
        download("local").write_bytes(b"wEights")
    server.content, server.cut = b"weights" if fault == "cut short" else b"wEights", 3 if fault == "cut short" else None
    with pytest.raises(FastdetError, match=r"hash.*try again"):
        fastdet.load("local")
    server.content, server.cut = b"weights", None
    assert download("local").read_bytes() == b"weights"


def test_a_failed_request_says_where_to_put_the_file(server):
    server.status = 404
    with pytest.raises(FastdetError, match=r"404.*checkpoints.local-\w+\.pth"):
        download("local")


def test_an_unknown_name_lists_the_known():
    with pytest.raises(FastdetError, match="ssd300-coco"):
        download("ssd")


def test_the_address_is_torchvisions_own():
    published = PUBLISHED["ssd300-coco"]
    assert published.url == SSD300_VGG16_Weights.COCO_V1.url
    assert published.sha256_prefix == "b556d3b4" and {len(each.sha256_prefix) for each in PUBLISHED.values()} == {8}


@pytest.mark.skipif(importlib.util.find_spec("mmdet") is None, reason="needs MMDetection")
@pytest.mark.parametrize(("name", "config"), MMDET_CONFIGS.items())
def test_the_addresses_are_mmdetections_own(name, config):
    folder = Path(importlib.util.find_spec("mmdet").origin).parent / ".mim" / "configs" / Path(config).parent
    entries = yaml.safe_load((folder / "metafile.yml").read_text())["Models"]
    assert [PUBLISHED[f"{name}-coco"].url] == [e["Weights"] for e in entries if e["Config"] == f"configs/{config}"]

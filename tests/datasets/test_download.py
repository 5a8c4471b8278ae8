import hashlib
import io
import re
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

import xaibook as xb
from xaibook.cli import app
from xaibook.datasets import catalog
from xaibook.datasets.catalog import DatasetEntry
from xaibook.datasets.download import download


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            if self.path not in served.files:
                return self.send_error(404)
            body = served.files[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if self.path in served.cut else body)

        def log_message(self, *args):
            pass

    def offer(name, body):
        served.files[f"/{name}"] = body
        return {f"http://127.0.0.1:{served.server_port}/{name}": f"sha256:{hashlib.sha256(body).hexdigest()}"}

    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.cut, served.asked, served.offer = {}, set(), [], offer
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def zipped(name, body=b"content"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, body)
    return buffer.getvalue()


def tarred(name, body=b"content", link=None):
    member = tarfile.TarInfo(name)
    member.type, member.linkname, member.size = (
        (tarfile.SYMTYPE, link, 0) if link else (tarfile.REGTYPE, "", len(body))
    )
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(body))
    return buffer.getvalue()


def test_data_get_downloads_once_with_progress(server, monkeypatch, tmp_path):
    Image.new("RGB", (8, 8)).save(photo := io.BytesIO(), "JPEG")
    archive = server.offer("a.tgz", tarred("imagenette2-320/val/n01440764/a.JPEG", photo.getvalue()))
    monkeypatch.setitem(catalog.DATASETS, "imagenette", DatasetEntry("imagenet.load_imagenette", "", archive))
    assert re.search("imagenette +missing", CliRunner().invoke(app, ["data", "list"]).output)
    first, second = (CliRunner().invoke(app, ["data", "get", "imagenette"]) for _ in range(2))
    assert "100%" in first.stderr
    assert first.stdout == second.stdout == "imagenette is on hand: 1 images.\n"
    assert server.asked == ["/a.tgz"]
    assert xb.load_dataset("imagenette")[0].label == 0
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["imagenette"]


def test_wafer_maps_download_and_a_failure_names_the_other_source(server, monkeypatch):
    pickled = (Path(__file__).parent / "pickles/python2-pandas0.19.pkl").read_bytes()
    archive = server.offer("wm811k-wafer-map", zipped("LSWMD.pkl", pickled))
    monkeypatch.setitem(catalog.DATASETS, "wm811k", replace(catalog.DATASETS["wm811k"], archives=archive))
    server.cut.add("/wm811k-wafer-map")
    assert "MIR-WM811K.zip" in str(CliRunner().invoke(app, ["data", "get", "wm811k"]).exception)
    server.cut.clear()
    assert CliRunner().invoke(app, ["data", "get", "wm811k"]).stdout == "wm811k is on hand: 4 images.\n"


def test_a_broken_connection_leaves_no_data_and_keeps_finished_archives(server, tmp_path):
    archives = server.offer("a.zip", zipped("a/1")) | server.offer("b.tgz", tarred("b/2"))
    server.cut.add("/b.tgz")
    with pytest.raises(xb.XaibookError, match="Cannot download"):
        download(archives, tmp_path / "set")
    assert not (tmp_path / "set").exists()
    server.cut.clear()
    download(archives, tmp_path / "set")
    assert server.asked == ["/a.zip", "/b.tgz", "/b.tgz"]
    assert [(tmp_path / "set" / name).read_text() for name in ("a/1", "b/2")] == ["content"] * 2


def test_an_interrupted_unpacking_leaves_no_data(server, tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    archives = server.offer("a.zip", zipped("a/1")) | server.offer("b.tgz", tarred("b/2"))
    monkeypatch.setattr(tarfile.TarFile, "extractall", interrupt)
    with pytest.raises(KeyboardInterrupt):
        download(archives, tmp_path / "set")
    assert not (tmp_path / "set").exists()
    assert not list(tmp_path.rglob("1"))


def test_a_wrong_checksum_a_missing_file_and_a_full_folder(server, tmp_path):
    archive = server.offer("a.zip", zipped("a"))
    server.files["/a.zip"] = zipped("b")
    with pytest.raises(xb.XaibookError, match="checksum"):
        download(archive, tmp_path / "set")
    server.files.clear()
    with pytest.raises(xb.XaibookError, match="404"):
        download(archive, tmp_path / "set")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    (tmp_path / "set/mine").mkdir(parents=True)
    with pytest.raises(xb.XaibookError, match="Move them away"):
        download(archive, tmp_path / "set")


@pytest.mark.parametrize("kind", ["tar up", "zip up", "absolute", "link"])
def test_an_archive_cannot_write_outside_its_folder(server, tmp_path, kind):
    bodies = {
        "tar up": tarred("../../escaped"),
        "zip up": zipped("../../escaped"),
        "absolute": tarred(str(tmp_path / "escaped")),
        "link": tarred("escaped", link=str(tmp_path)),
    }
    with pytest.raises(xb.XaibookError, match="points outside"):
        download(server.offer("a", bodies[kind]), tmp_path / "set")
    assert not list(tmp_path.rglob("escaped"))
    assert not (tmp_path / "set").exists()


def test_a_file_that_is_no_archive_is_kept_as_it_is(server, tmp_path):
    download(server.offer("digits.gz", b"plain"), tmp_path / "mnist")
    assert {path.name: path.read_bytes() for path in (tmp_path / "mnist").iterdir()} == {
        "digits.gz": b"plain"
    }

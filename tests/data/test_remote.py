import os
import subprocess
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import fsspec
import pytest
import tenacity
from moto.server import ThreadedMotoServer

from rcal_dist.data import remote
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading import sampler
from rcal_dist.data.loading.cache import ChunkCache
from rcal_dist.data.loading.reader import Reader
from rcal_dist.errors import UserError
from tests.support.commands import BIN, Ranks, command_line, free_port, refused, succeeds
from tests.support.datasets import contents
from tests.support.images import labelled_members, picture, write_tar
from tests.support.runs import model_bytes
from tests.support.servers import file_server

EXPECTED = [(f"{n:05d}.png", str(n % 2), picture(n)) for n in range(58)]


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PAUSE", tenacity.wait_none())
    for shard, numbers in enumerate([range(50), range(50, 57), range(57, 58)]):
        write_tar(tmp_path / f"shards/{shard}.tar", labelled_members(numbers))
    return tmp_path / "shards"


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("pattern", ["{0..2}.tar", "*.tar", ""])
def test_dropped_connections_lose_and_double_nothing(tmp_path, shards, monkeypatch, ranges, pattern):
    monkeypatch.setattr(sampler, "LEAST_CHUNKS", 8)
    with file_server(shards, ranges, drop_every=2) as server:
        succeeds("index", f"{server.url}/{pattern}", tmp_path / "set", "--workers=1")
        assert contents(tmp_path / "set") == EXPECTED


def test_a_dead_server_is_named(tmp_path, shards):
    with file_server(shards) as server:
        assert "3.tar: it is missing" in refused("index", f"{server.url}/{{0..3}}.tar", tmp_path / "set")
        succeeds("index", f"{server.url}/{{0..2}}.tar", tmp_path / "set")
    with pytest.raises(UserError, match=r"0\.tar after 15 tries"):
        contents(tmp_path / "set")


def test_s3(tmp_path, shards, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            monkeypatch.setenv(name, "testing")
        store = fsspec.filesystem("s3")
        store.mkdir("photos")
        store.put(f"{shards}/", "photos/train/", recursive=True)
        succeeds("index", "s3://photos/train", tmp_path / "set")
        assert contents(tmp_path / "set") == EXPECTED

        store.mkdir("public", acl="public-read")
        store.put(f"{shards}/", "public/train/", recursive=True, ACL="public-read")
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(tmp_path))
        command = [BIN / "rcal", "index", "s3://public/train", tmp_path / "public"]
        subprocess.run(command, check=True, timeout=60)
        assert contents(tmp_path / "public") == EXPECTED
    finally:
        server.stop()


def test_the_cache_stays_within_its_size_and_heals(tmp_path, shards):
    with file_server(shards) as server:
        succeeds("index", f"{server.url}/", tmp_path / "set")
        reader = Reader(Dataset(tmp_path / "set"), ChunkCache(tmp_path / "cache", 10_000))
        for sample in range(58):
            assert reader.read(sample) == picture(sample)
            assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.chunk")) <= 10_000
        for path in (tmp_path / "cache").rglob("*.chunk"):
            os.truncate(path, 10)
        assert reader.read(57) == picture(57)


def test_uneven_shards_on_two_ranks_with_workers_are_fetched_once(tmp_path, shards, tiny):
    settings = *tiny, "data.test=", "data.workers=2", f"data.cache_dir={tmp_path / 'cache'}", "recipe=erm"
    succeeds("index", shards, tmp_path / "local")
    with file_server(shards) as server:
        succeeds("index", f"{server.url}/", tmp_path / "remote")
        server.sent = 0
        for name in "local", "remote":
            paths = f"data.train={tmp_path / name}", f"out={tmp_path / f'{name} run'}"
            Ranks(2, command_line, "run", *settings, *paths).succeed()
        assert 0 < server.sent <= sum(len(data) for *_, data in EXPECTED)
    assert model_bytes(tmp_path / "remote run") == model_bytes(tmp_path / "local run")


SIGNED = "X-Amz-Credential=AKIA%2Fus&X-Amz-Signature=a%2Bb%3Ac%7E"


@pytest.mark.parametrize("query", [SIGNED, "download=true"])
def test_queries_and_redirects_keep_their_signature(tmp_path, shards, query):
    def answer(request):
        path, _, given = request.path.partition("?")
        if given == "download=true":
            return 302, {"Location": f"{path}?{SIGNED}"}, b""
        return None if given == SIGNED else (403, {}, b"")

    with file_server(shards, intercept=answer) as server:
        said = succeeds("index", f"{server.url}/{{0..2}}.tar?{query}", tmp_path / "set").output
        assert contents(tmp_path / "set") == EXPECTED
    stored = b"".join(path.read_bytes() for path in (tmp_path / "set").rglob("*") if path.is_file())
    assert "a%2Bb" not in said and b"a%2Bb" not in stored


@pytest.mark.parametrize("answer", [(403, {}, b"<Error/>"), (200, {}, b"\n<!DOCTYPE html><html>")])
def test_servers_that_do_not_say_404(tmp_path, shards, answer):
    def others(request):
        return None if (shards / request.path[1:]).is_file() else answer

    with file_server(shards, intercept=others) as server:
        said = succeeds("index", f"{server.url}/{{0..2}}.tar", tmp_path / "set").output
        assert contents(tmp_path / "set") == EXPECTED
        assert ("web page" in said) == (answer[0] == 200)
        assert "3.tar" in refused("index", f"{server.url}/{{0..3}}.tar", tmp_path / "other")


def test_retry_after_is_honoured(tmp_path, shards):
    times = []

    def busy_at_first(request):
        times.append(time.monotonic())
        return (429, {"Retry-After": 1}, b"") if len(times) == 1 else None

    with file_server(shards, intercept=busy_at_first) as server:
        succeeds("index", f"{server.url}/{{0..2}}.tar", tmp_path / "set")
    assert times[1] - times[0] > 0.99


def test_an_outage_of_two_minutes_is_survived(tmp_path, monkeypatch):
    write_tar(tmp_path / "0.tar", labelled_members(range(4)))
    slept = []
    monkeypatch.setattr(tenacity.nap, "time", SimpleNamespace(sleep=slept.append))
    with file_server(tmp_path, intercept=lambda _: (503, {}, b"") if sum(slept) < 120 else None) as server:
        assert "Trying for 3 minutes" in succeeds("index", f"{server.url}/0.tar", tmp_path / "set").output
    assert sum(slept) >= 120


def test_a_proxy_is_used(tmp_path, shards, monkeypatch):
    def forward(request):
        request.path = urlsplit(request.path).path

    with file_server(shards, intercept=forward) as proxy:
        for name in "http_proxy", "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        succeeds("index", f"http://127.0.0.1:{free_port()}/{{0..2}}.tar", tmp_path / "set")
        assert contents(tmp_path / "set") == EXPECTED

"""Stores at `s3://`, on a real S3 server."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec.config
import pytest
import s3fs
import zarr
from moto.server import ThreadedMotoServer
from support.stores import assert_same, contents
from support.tiny import random_traces, write_jsonl
from upath import UPath

import probekit
from probekit import ProbekitError
from probekit.store.location import locate, put_new

pytestmark = pytest.mark.heavy
TRACES = random_traces({n: [12, 17, 5, 8] for n in range(4, 10)})
OPTIONS = {"signals": "mlp", "layers": 1, "pool": "mean"}


@pytest.fixture(scope="module")
def files():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {"endpoint_url": "http://{}:{}".format(*server.get_host_and_port()), "key": "k", "secret": "s"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setitem(fsspec.config.conf, "s3", settings)
        yield s3fs.S3FileSystem(use_listings_cache=False)
    server.stop()


@pytest.fixture
def url(files):
    files.mkdir(bucket := uuid.uuid4().hex)
    return f"s3://{bucket}/stores/s.zarr"


def test_every_command_takes_a_url(url, files, model, tmp_path):
    traces = write_jsonl(tmp_path / "t.jsonl", TRACES)
    local = probekit.extract(traces, model=model, out=tmp_path / "s.zarr", **OPTIONS)
    for shard in ("0/2", "1/2"):
        probekit.extract(traces, model=model, out=url, shard=shard, **OPTIONS)
    assert_same(url, local, 1e-4)
    assert zarr.open_group(url, mode="r").attrs["recipe"] == local.recipe
    assert probekit.export(url, out=tmp_path / "s.h5").exists()
    there, here = (probekit.probe(each, out=tmp_path / str(i)) for i, each in enumerate((url, local.path)))
    assert there["evaluations"][0]["auc"] == pytest.approx(here["evaluations"][0]["auc"], abs=0.01)

    files.rm(files.glob(f"{url}/parts/*/mlp/c.*")[0])
    assert [damage["problem"] for damage in probekit.verify(url)["damage"]] == ["is missing"]
    with pytest.raises(ProbekitError, match="missing or damaged"):
        contents(url)
    assert_same(probekit.extract(traces, model=model, out=url, **OPTIONS), local, 1e-4)
    assert probekit.verify(url)["ok"]


def test_a_store_stands_for_its_url_and_keeps_its_storage_options(url, files):
    files.put(f"{Path(__file__).parents[1]}/frozen/store-v1.zarr/", url, recursive=True)
    again = probekit.open_store(probekit.open_store(UPath(url, max_concurrency=3)))
    assert os.fspath(again) == url
    assert again.path.storage_options["max_concurrency"] == 3


def test_an_object_that_exists_is_never_replaced(url):
    path = locate(url) / "zarr.json"
    assert put_new(path, b"first")
    with ThreadPoolExecutor(4) as threads:
        assert not any(threads.map(lambda _: put_new(path, b"later"), range(4)))
    assert path.read_bytes() == b"first"


def test_a_foreign_prefix_and_a_missing_bucket_are_refused(url, files, model, tmp_path, no_weights):
    no_weights()
    traces = write_jsonl(tmp_path / "t.jsonl", TRACES)
    files.pipe_file(f"{url}/notes.txt", b"mine")
    for out, message in ((url, "not a probekit store"), ("s3://absent/s.zarr", "bucket"), ("s9://b/s", "not a URL")):
        with pytest.raises(ProbekitError, match=message):
            probekit.extract(traces, model=model, out=out)
    assert len(files.find(url)) == 1

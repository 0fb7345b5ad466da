"""A stand-in for Cloud Storage as gcsfs, ArrayRecord and TensorStore show it. It opens no socket.

Objects are files below `root`, but a folder there that holds no file does not exist. Faults are
raised as they are once a library's own retries have run out, so they are harsher than real ones.
"""

import datetime
import multiprocessing.process
import random
import socket
import threading
from collections import Counter
from pathlib import Path

import fsspec
import tensorstore
from array_record.python.array_record_module import ArrayRecordReader
from etils.epath import backend
from fsspec.registry import _registry
from gcsfs.retry import HttpError
from orbax.checkpoint._src.path import gcs_utils

from unistream_jax import buckets, faults, locations, work_lock
from unistream_jax.data import shard_reader


class Bucket:
    """`fault_rate` of the requests fail, and all for which `down(kind, name)` is true."""

    def __init__(self, root, fault_rate=0.0, seed=0):
        self.root, self.fault_rate, self.seed = Path(root), fault_rate, seed
        self.down = lambda kind, name: False
        self.tensorstore_attempts = 1  # The real one makes 33 at each request.
        self.requests, self.faults, self.shard_bytes = Counter(), Counter(), 0
        self._asked, self._lock = Counter(), threading.Lock()

    def file(self, name):
        return self.root / str(name).removeprefix("gs://")

    def fails(self, kind, name):
        """The draw depends on the object and not on the order in which threads arrive."""
        with self._lock:
            self._asked[kind, name] += 1
            self.requests[kind] += 1
            draw = random.Random(f"{self.seed} {kind} {name} {self._asked[kind, name]}").random()
            failed = draw < self.fault_rate or self.down(kind, name)
            self.faults[kind] += failed
        return failed

    def install(self, monkeypatch):
        """Use a `pytest.MonkeyPatch`. Other processes know nothing of it, so none may start."""
        client = type("Client", (_FileSystem,), {"bucket": self})
        for protocol in client.protocol:
            monkeypatch.setitem(_registry, protocol, client)
        monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", fsspec.filesystem)
        monkeypatch.setattr(buckets, "_client", buckets._client.__wrapped__)
        monkeypatch.setenv("EPATH_USE_TF", "0")
        monkeypatch.setattr(shard_reader, "ArrayRecordReader", self._open_shard)
        monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", self._kvstore)
        monkeypatch.setattr(tensorstore, "open", self._unreliable(tensorstore.open))
        for owner, name in [
            (gcs_utils, "_get_storage_client"),
            (gcs_utils, "_get_storage_control_client"),
            (socket.socket, "connect"),
            (socket, "getaddrinfo"),
            (multiprocessing.process.BaseProcess, "start"),
        ]:
            monkeypatch.setattr(owner, name, _forbidden)
        monkeypatch.setattr(faults, "FIRST_WAIT_SECONDS", 1e-4)
        monkeypatch.setattr(work_lock, "RENEWAL_SECONDS", 0.05)
        locations.local_copy.cache_clear()  # Another test's bucket had the same name.
        return self

    def _open_shard(self, name, options):
        remote = name.startswith("gs://")
        return _Shard(self, name, options) if remote else ArrayRecordReader(name, options)

    def _kvstore(self, name):
        return {"driver": "file", "path": str(self.file(name))}

    def _unreliable(self, open_array):
        def opening(spec, **options):
            fields = spec if isinstance(spec, dict) else spec.to_json()
            fields = fields.get("base", fields)  # A restore wraps the array in a cast.
            store = fields["kvstore"]
            base = store.get("base", store)
            assert "gs://" not in str(store) and "'gcs" not in str(store), store
            asks = fields["driver"] == "zarr" and not options.get("create")  # Once on each host.
            if asks and str(self.root) in str(base):
                folder = base["path"] if isinstance(base, dict) else base
                name = f"{folder.rpartition(f'{self.root}/')[2]} {store.get('path')}"
                kind = "save" if options.get("assume_metadata") else "restore"
                if all(self.fails(kind, name) for _ in range(self.tensorstore_attempts)):
                    raise ValueError(
                        "ABORTED: All 32 retry attempts failed: UNAVAILABLE: HTTP response "
                        "code: 503 [http_response_code='503']"
                    )
            return open_array(spec, **options)

        return opening


def _forbidden(*_, **__):
    raise AssertionError("this would leave the stand-in for the bucket")


class _Shard:
    """Like ArrayRecord's reader, it fails to open in silence, and its errors have no code."""

    def __init__(self, bucket, name, options):
        self._bucket, self._name = bucket, name
        self._in_ranges = "readahead_buffer_size:0" not in options
        self._reader = ArrayRecordReader(
            str(bucket.file("missing" if bucket.fails("open shard", name) else name)), options
        )
        self.ok, self.num_records = self._reader.ok, self._reader.num_records

    def read(self, *which):
        records = self._reader.read(*which)
        size = sum(map(len, records))
        self._bucket.shard_bytes += size
        count = 1 + size // (16 << 20) if self._in_ranges and len(which) == 2 else len(records)
        if any([self._bucket.fails("read shard", self._name) for _ in range(count)]):  # noqa: C419
            raise RuntimeError(f"Retry policy exhausted: Service Unavailable; reading {self._name}")
        return records


class _FileSystem(fsspec.AbstractFileSystem):
    """It keeps listings unless told not to. Its base class moves by copying and then deleting."""

    protocol = ("gs", "gcs")

    def _request(self, kind, path):
        if self.bucket.fails(kind, path):
            raise HttpError({"code": 503, "message": "Service Unavailable"})
        return self.bucket.file(path)

    def _change(self, kind, path, change):
        """Half of the faults come after the change, as when only the reply is lost."""
        failed = self.bucket.fails(kind, path)
        if not failed or (self.bucket.faults[kind] % 2 and not self.bucket.down(kind, path)):
            change(self.bucket.file(path))
            self.dircache.clear()
        if failed:
            raise HttpError({"code": 503, "message": "Service Unavailable"})

    def _described(self, file):
        name = str(file.relative_to(self.bucket.root))
        if file.is_file():
            mtime = datetime.datetime.fromtimestamp(file.stat().st_mtime)
            return {"name": name, "type": "file", "size": file.stat().st_size, "mtime": mtime}
        if "/" not in name or any(path.is_file() for path in file.rglob("*")):
            return {"name": name, "type": "directory", "size": 0}
        return None

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        if not (found := self.dircache.get(path)):
            folder = self._request("list", path)
            files = [folder] if folder.is_file() else sorted(folder.glob("*"))
            if not (found := [*filter(None, map(self._described, files))]) and "/" in path:
                raise FileNotFoundError(path)
            self.dircache[path] = found
        return found if detail else [entry["name"] for entry in found]

    def info(self, path, **_):
        path = self._strip_protocol(path)
        if listing := self.dircache.get(self._parent(path)):
            found = next((entry for entry in listing if entry["name"] == path), None)
        else:
            found = self._described(self._request("info", path))
        if not found:
            raise FileNotFoundError(path)
        return found

    def exists(self, path, **_):
        try:
            return bool(self.info(path))
        except FileNotFoundError:
            return False

    def cat_file(self, path, start=None, end=None, **_):
        file = self._request("read", self._strip_protocol(path))
        if not file.is_file():
            raise FileNotFoundError(path)
        with file.open("rb") as content:
            content.seek(start or 0)
            return content.read(-1 if end is None else end - (start or 0))

    def pipe_file(self, path, value, **_):
        def write(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            upload = self.bucket.root / f"upload-{threading.get_native_id()}"
            upload.write_bytes(value)
            upload.replace(file)

        self._change("write", self._strip_protocol(path), write)

    def get_file(self, rpath, lpath, **_):
        Path(lpath).write_bytes(self.cat_file(rpath))

    def put_file(self, lpath, rpath, **_):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def cp_file(self, path1, path2, **_):
        if not (source := self.bucket.file(self._strip_protocol(path1))).is_dir():
            self.pipe_file(path2, source.read_bytes())

    def rm_file(self, path):
        self._change("delete", self._strip_protocol(path), Path.unlink)

    def rm(self, path, recursive=False, maxdepth=None):
        """Like gcsfs, it goes on past a failed object, and raises at the end."""
        root = self.bucket.file(self._strip_protocol(path))
        self._request("list", self._strip_protocol(path))
        files = [file for file in [root, *root.rglob("*" if recursive else "")] if file.is_file()]
        errors = [] if files else [FileNotFoundError(path)]
        for file in files:
            try:
                self.rm_file(str(file.relative_to(self.bucket.root)))
            except HttpError as error:
                errors.append(error)
        if errors:
            raise errors[0]

"""Save and load estimators and models on any file system that Spark reaches.

metadata/            Spark ML's JSON, with `instep_format` and every parameter that is plain data
weights.safetensors  the tensors
objects.pickle       the other parameters: the user's classes and functions
"""

import json
import zlib
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)

from instep._base.errors import InputError
from instep._base.files import check_format
from instep.spark._freezing import Frozen, freeze

FORMAT = 1
_FILES = "objects.pickle", "weights.safetensors"
_PIECE_BYTES = 1 << 22


class Persistent(MLWritable, MLReadable):
    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        return _Reader(cls)


class _Writer(MLWriter):
    def __init__(self, instance: Any) -> None:
        super().__init__()
        self._instance = instance
        # Frozen now: `overwrite` deletes the earlier model before `saveImpl` runs.
        given = {name: value for name, value in instance._values().items() if instance.isSet(name)}
        self._plain = {name: value for name, value in given.items() if _is_plain(value)}
        others = {name: value for name, value in given.items() if name not in self._plain}
        self._frozen = freeze(others, given.get("custom_objects"), given.get("model"))

    def saveImpl(self, path: str) -> None:
        contents = dict(zip(_FILES, (self._frozen.code, self._frozen.tensors), strict=True))
        files, folder = _locate(self.sparkSession, path)
        if files.exists(folder):
            raise InputError(
                f"{path} exists already. Choose another path, or use write().overwrite().save(path)."
            )
        for name, content in contents.items():
            stream = files.create(_locate(self.sparkSession, f"{path}/{name}")[1], False)
            try:
                for start in range(0, len(content), _PIECE_BYTES):
                    stream.write(content[start : start + _PIECE_BYTES])
            finally:
                stream.close()
        # Written last, so that a save which was cut short does not load.
        extra = {
            "instep_format": FORMAT,
            "crc32": {name: zlib.crc32(data) for name, data in contents.items()},
        }
        DefaultParamsWriter.saveMetadata(self._instance, path, self.sparkSession, extra, self._plain)


class _Reader(MLReader):
    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        files, place = _locate(self.sparkSession, f"{path}/metadata")
        if not files.exists(place):
            raise InputError(f"{path} is not a saved {self._kind.__name__}: it has no metadata folder.")
        metadata = DefaultParamsReader.loadMetadata(str(path), self.sparkSession)
        saved = metadata["class"].rpartition(".")[2]
        if saved not in [kind.__name__ for kind in self._kind.__mro__]:
            raise InputError(f"{path} holds a {saved}, not a {self._kind.__name__}. Use {saved}.load.")
        check_format(Path(path), metadata.get("instep_format"), FORMAT)
        frozen = Frozen(*(self._read(f"{path}/{name}", metadata["crc32"][name]) for name in _FILES))
        instance = self._kind()._resetUid(metadata["uid"])
        return instance.setParams(**metadata["paramMap"], **frozen.thaw())

    def _read(self, path: str, checksum: int) -> bytes:
        files, place = _locate(self.sparkSession, path)
        try:
            stream = files.open(place)
            try:
                content = b"".join(iter(lambda: bytes(stream.readNBytes(_PIECE_BYTES)), b""))
            finally:
                stream.close()
        except Py4JJavaError as error:
            cause = error.java_exception.getMessage()
            raise InputError(f"{path} cannot be read: {cause}. Copy the model's folder again.") from None
        if zlib.crc32(content) != checksum:
            raise InputError(
                f"{path} is damaged: its checksum does not match. Copy the model's folder again."
            )
        return content


def exists(session: Any, path: str) -> bool:
    files, place = _locate(session, path)
    return files.exists(place)


def _locate(session: Any, path: str) -> tuple[Any, Any]:
    """PySpark has no public way to Hadoop's file systems, on which the model may lie."""
    place = session._jvm.org.apache.hadoop.fs.Path(str(path))
    return place.getFileSystem(session._jsc.hadoopConfiguration()), place


def _is_plain(value: Any) -> bool:
    try:
        return json.loads(json.dumps(value, allow_nan=False)) == value
    except (TypeError, ValueError):
        return False

"""CIFAR-10 (Krizhevsky, 2009), from its binary version in a folder or by a download."""

import gzip
import os
import tarfile
import zlib
from pathlib import Path
from typing import Any

from d2l_local.data.files import Split, as_split, fetch

import numpy as np

CIFAR_CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip
SITE = "https://www.cs.toronto.edu/~kriz"
ARCHIVE = "cifar-10-binary.tar.gz"
MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
UNPACKED = "cifar-10-batches-bin"
FILES = (*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin")
RECORD = 1 + 3 * 32 * 32  # a label, then the red, green and blue planes


def load_cifar10(folder: str | os.PathLike[str] | None = None) -> tuple[Split, Split]:
    """`(train_images, train_labels), (test_images, test_labels)`: 50,000 and 10,000.

    Images are float32 in [0, 1], of shape (n, 3, 32, 32). Labels are int64, and index
    CIFAR_CLASSES. They come from `folder`, which holds the official binary archive or what it
    unpacks to. Without one, they come from a 170 MB download that is cached.
    """
    if folder is None:
        source = fetch(f"{SITE}/{ARCHIVE}", MD5, "cifar-10")
    else:
        source = _find(Path(folder).expanduser())
    contents = _read(source)
    longest = max(map(len, contents.values()), default=0)
    records = [_records(source, name, contents.get(name), longest) for name in FILES]
    parts = np.concatenate(records[:-1]), records[-1]
    train, test = (as_split(part[:, 1:].reshape(-1, 3, 32, 32), part[:, 0]) for part in parts)
    return train, test


def _find(folder: Path) -> Path:
    if folder.is_file():  # the archive itself
        return folder
    for path in (folder / UNPACKED, folder):
        if any((path / name).is_file() for name in FILES):
            return path
    for path in (folder / ARCHIVE, folder / ARCHIVE.removesuffix(".gz")):
        if path.is_file():
            return path
    raise FileNotFoundError(
        f"{folder} holds neither {ARCHIVE} nor {UNPACKED}, which it unpacks to. (The Python and "
        "Matlab versions won't do.) Leave out `folder` to download it."
    )


def _read(path: Path) -> dict[str, bytes]:
    """A folder's files, or an archive's, of which nothing is unpacked to the disk."""
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in FILES if (path / name).is_file()}
    try:
        archive: Any
        with tarfile.open(path) as archive:
            files = (x for x in archive if x.isfile() and Path(x.name).name in FILES)
            contents = {Path(x.name).name: archive.extractfile(x).read() for x in files}
            archive.fileobj.read()  # gzip tests its checksum at the end
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated, or is not an archive. Get it again.") from error
    return contents


def _records(source: Path, name: str, content: bytes | None, length: int) -> np.ndarray:
    if content is None:
        raise FileNotFoundError(f"{source} lacks {name}. It has to be the binary version, whole.")
    values = np.frombuffer(content, np.uint8)
    if not 0 < len(values) == length or length % RECORD or values[::RECORD].max() > 9:
        raise ValueError(f"{name} in {source} is truncated, or is not CIFAR-10's. Get it again.")
    return values.reshape(-1, RECORD)

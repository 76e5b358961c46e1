"""Zalando's Fashion-MNIST: a bundled subset, or the whole from a folder or a download."""

import gzip
import hashlib
import os
import zlib
from contextlib import suppress
from pathlib import Path

from d2l_local.data.files import Split, as_split, bundled, cache_folder, fetch

import numpy as np

FASHION_CLASSES = (
    "T-shirt/top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag",
    "ankle boot",
)  # fmt: skip
SUBSET_FILE = "fashion_mnist_subset.npz"
SUBSET_SHA1 = "b2c05e3b045a9c0d8a64b7ca5e62ddd35018c7d7"
PARTS = ("train_images", "train_labels", "test_images", "test_labels")

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# For each part: the MD5 of the official download, and the SHA-1 of what it unpacks to. The
# second also fits copies that were unpacked, or packed again as Debian's are.
FILES = {
    "train-images-idx3-ubyte": (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "b9bd999c0106c9b8b4b0cefce58c9a6060f27095",
    ),
    "train-labels-idx1-ubyte": (
        "25c81989df183df01b3e8a0aad5dffbe",
        "4bccf37222e01638381eaa326bf730337a597267",
    ),
    "t10k-images-idx3-ubyte": (
        "bef4ecab320f06d8554ea6380940ec79",
        "880056926db704f9f713097915f99da346f5b1d1",
    ),
    "t10k-labels-idx1-ubyte": (
        "bb300cfdad3c16e7a12a480ee83cd310",
        "958122e8b4b97fd4e71eca2d08ef754ed77c3ad9",
    ),
}


def load_fashion_mnist(
    full: bool = False, folder: str | os.PathLike[str] | None = None
) -> tuple[Split, Split]:
    """`(train_images, train_labels), (test_images, test_labels)`, as NumPy arrays.

    Images are float32 in [0, 1], of shape (n, 28, 28). Labels are int64, and index
    FASHION_CLASSES. By default there are 10,000 and 2,000, equally many of each class, and no
    network is used. `full=True` gives all 60,000 and 10,000: from the four official files in
    `folder` or, without one, by a 31 MB download that is cached.
    """
    if not isinstance(full, bool):
        raise TypeError(f"full must be True or False, not {full!r}; a path goes in `folder=`")
    if full:
        parts = read_full(folder)
    elif folder is not None:
        raise ValueError("folder is where the whole data set is read from: pass full=True too")
    else:
        with np.load(bundled(SUBSET_FILE, SUBSET_SHA1)) as archive:
            parts = [archive[name] for name in PARTS]
    return as_split(*parts[:2]), as_split(*parts[2:])


def downloaded() -> Path | None:
    """The cache's folder, if the whole data set is in it."""
    folder = cache_folder("fashion-mnist")
    return folder if all((folder / f"{name}.gz").is_file() for name in FILES) else None


def read_full(folder: str | os.PathLike[str] | None) -> list[np.ndarray]:
    """The four PARTS of the whole data set, as bytes."""
    if folder is None:
        paths = [fetch(f"{URL}/{name}.gz", FILES[name][0], "fashion-mnist") for name in FILES]
    else:
        paths = [_find(Path(folder).expanduser(), name) for name in FILES]
    return [_read_idx(path, sha1) for path, (_, sha1) in zip(paths, FILES.values(), strict=True)]


def _find(folder: Path, name: str) -> Path:
    for path in (folder / f"{name}.gz", folder / name):
        if path.is_file():
            return path
    raise FileNotFoundError(
        f"{folder} does not hold {name}.gz. It needs {', '.join(FILES)}, gzipped or not. "
        "Leave out `folder` to download them."
    )


def _read_idx(path: Path, sha1: str) -> np.ndarray:
    content = path.read_bytes()
    with suppress(EOFError, gzip.BadGzipFile, zlib.error):  # a browser may have unpacked it
        content = gzip.decompress(content)
    if hashlib.sha1(content).hexdigest() != sha1:
        raise ValueError(f"{path} is truncated, or is not Fashion-MNIST's file. Get it again.")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)

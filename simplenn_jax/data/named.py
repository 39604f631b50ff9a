"""Public data sets by name, downloaded once and checked against their published MD5 sums."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from simplenn_jax.base.cache import cache_folder
from simplenn_jax.base.errors import InputError, notice


class NamedSet(NamedTuple):
    url: str
    md5: dict[str, str]


def _idx(*sums: str) -> dict[str, str]:
    kinds = ("images-idx3", "labels-idx1")
    return dict(
        zip([f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in kinds], sums, strict=True)
    )


NAMED_SETS = {
    "mnist": NamedSet(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        _idx(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion-mnist": NamedSet(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        _idx(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "cifar10": NamedSet(
        "https://www.cs.toronto.edu/~kriz", {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}
    ),
    "svhn": NamedSet(
        "http://ufldl.stanford.edu/housenumbers",
        {
            "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
        },
    ),
}


def fetch(name: str) -> list[Path]:
    """The set's files in the cache. SIMPLENN_MIRROR replaces the publisher by MIRROR/name/file."""
    import pooch

    folder, mirror = cache_folder() / "data" / name, os.environ.get("SIMPLENN_MIRROR")
    base = f"{mirror.rstrip('/')}/{name}" if mirror else NAMED_SETS[name].url
    pooch.get_logger().setLevel("WARNING")
    for file, md5 in NAMED_SETS[name].md5.items():
        url, present = f"{base}/{file}", (folder / file).exists()
        if not present:
            notice(f"downloading {url}")
        downloader: Any = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=30)
        try:
            pooch.retrieve(url, f"md5:{md5}", file, folder, downloader=downloader)
        except (OSError, ValueError) as error:
            cause = "the download failed" if isinstance(error, OSError) else "the download's MD5 is wrong"
            if present:
                cause = f"the {file} that is there has the wrong MD5, and {cause}"
            files = ", ".join(NAMED_SETS[name].md5)
            raise InputError(f"{cause}; fetch {files} from {base}/ and put them in {folder}") from error
    return [folder / file for file in NAMED_SETS[name].md5]

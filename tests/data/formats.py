"""Writers of every format that we read. Each takes a folder, NHWC images and labels, and gives a path."""

import bz2
import gzip
import tarfile

import h5py
import numpy as np
import scipy.io
import scipy.sparse
from PIL import Image


def rows(x):
    return x.transpose(0, 3, 1, 2).reshape(len(x), -1)


def write(path, content):
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes({".gz": gzip.compress, ".bz2": bz2.compress}.get(path.suffix, bytes)(content))
    return path


def mat(folder, **variables):
    scipy.io.savemat(folder / "a.mat", variables, do_compression=True)
    return folder / "a.mat"


def mat73(folder, **variables):
    with h5py.File(folder / "a.mat", "w", userblock_size=512) as file:
        for name, value in variables.items():
            if scipy.sparse.issparse(value):
                node = file.create_group(name)
                node.update(
                    {"data": value.data, "ir": value.indices.astype("u8"), "jc": value.indptr.astype("u8")}
                )
                node.attrs["MATLAB_sparse"] = value.shape[0]
            else:
                node = file.create_dataset(name, data=value.T)
            node.attrs["MATLAB_class"] = np.bytes_("double")
    return folder / "a.mat"


def hdf5(folder, arrays):
    with h5py.File(folder / "a.h5", "w") as file:
        file.update(arrays)
    return folder / "a.h5"


def npz(folder, **arrays):
    np.savez(folder / "a.npz", **arrays)
    return folder / "a.npz"


def npy(folder, x, y):
    np.save(folder / "x_train.npy", x)
    np.save(folder / "y_train.npy", y)
    return folder / "x_train.npy"


def idx_bytes(array):
    return (
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
    )


def idx(folder, x, y, suffix="", parts=("train",)):
    for part in parts:
        write(folder / f"{part}-labels-idx1-ubyte{suffix}", idx_bytes(y))
        write(folder / f"{part}-images-idx3-ubyte{suffix}", idx_bytes(x))
    return folder


def libsvm_text(x, y, base=1):
    pairs = (" ".join(f"{i + base}:{value}" for i, value in enumerate(row) if value) for row in rows(x))
    return "".join(f"{label} {line}\n" for label, line in zip(y, pairs, strict=True))


def csv_text(x, y, separator=",", last=False):
    table = [
        ["Label", *(f"p{i}" for i in range(x[0].size))],
        *([label, *row] for label, row in zip(y, rows(x), strict=True)),
    ]
    return "".join(separator.join(map(str, row[1:] + row[:1] if last else row)) + "\n" for row in table)


def cifar(folder, x, y):
    for name in ("data_batch_1.bin", "test_batch.bin"):
        write(folder / name, np.column_stack([y, rows(x)]).astype("u1").tobytes())
    return folder


def cifar_archive(folder, x, y):
    (folder / "bin").mkdir()
    with tarfile.open(folder / "a.tar.gz", "w:gz") as archive:
        archive.add(cifar(folder / "bin", x, y), "cifar-10-batches-bin")
    return folder / "a.tar.gz"


def pictures(folder, x, y):
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(folder / str(label) / f"{number}.png")
    write(folder / str(y[0]) / "._0.png", "what macOS leaves behind")
    return folder


def sparse(x):
    return scipy.sparse.csc_array(rows(x).astype(float))


WRITERS = {
    "mat": lambda d, x, y: mat(d, Z=rows(x).astype(float), y=y[:, None].astype(float)),
    "mat, sparse": lambda d, x, y: mat(d, Z=sparse(x), y=y),
    "mat, X and one-hot Y": lambda d, x, y: mat(d, X=rows(x), Y=np.eye(3)[y]),
    "mat, instances in columns": lambda d, x, y: mat(d, fea=rows(x).T, gnd=y, extra=1),
    "mat, SVHN": lambda d, x, y: mat(d, X=x.transpose(1, 2, 3, 0), y=y[:, None]),
    "mat 7.3": lambda d, x, y: mat73(d, fea=rows(x), gnd=y[:, None]),
    "mat 7.3, sparse": lambda d, x, y: mat73(d, Z=sparse(x), y=y[:, None]),
    "hdf5": lambda d, x, y: hdf5(d, {"images": x, "labels": y}),
    "hdf5, groups": lambda d, x, y: hdf5(
        d, {"train/data": rows(x), "train/target": y, "test/data": rows(x), "test/target": y}
    ),
    "npz, Keras": lambda d, x, y: npz(d, x_train=x, y_train=y[:, None], x_test=x, y_test=y),
    "npz, NCHW floats": lambda d, x, y: npz(d, arr_0=x.transpose(0, 3, 1, 2).astype("f4"), arr_1=y),
    "npy": npy,
    "npy folder": lambda d, x, y: npy(d, x, y).parent,
    "idx": idx,
    "idx, gzipped with a test part": lambda d, x, y: idx(d, x, y, ".gz", ("train", "t10k")),
    "libsvm": lambda d, x, y: write(d / "a.t", libsvm_text(x, y)),
    "libsvm from 0, gz": lambda d, x, y: write(d / "a.gz", libsvm_text(x, y, base=0)),
    "libsvm with comments, bz2": lambda d, x, y: write(
        d / "a.bz2", "# é\n\n" + libsvm_text(x, y).replace("\n", " # x\r\n")
    ),
    "csv": lambda d, x, y: write(d / "a.csv", csv_text(x, y)),
    "csv from Excel": lambda d, x, y: write(
        d / "a.csv", "\ufeff" + csv_text(x, y, ";", True).replace("\n", "\r\n;;\r\n")
    ),
    "csv with decimal commas": lambda d, x, y: write(
        d / "a.csv", csv_text(x.astype(float), y, ";").replace(".", ",")
    ),
    "tsv": lambda d, x, y: write(d / "a.tsv.gz", csv_text(x, y, "\t")),
    "cifar": cifar,
    "cifar archive": cifar_archive,
    "pictures": pictures,
    "pictures, train and test": lambda d, x, y: (
        [pictures(d / part, x, y) for part in ("train", "test")][0].parent
    ),
}
WITH_TEST_PART = {
    "hdf5, groups",
    "npz, Keras",
    "idx, gzipped with a test part",
    "cifar",
    "cifar archive",
    "pictures, train and test",
}

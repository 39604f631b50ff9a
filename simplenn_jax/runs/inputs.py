"""The flags that name a run's inputs. Every other flag is a field of `Settings` or of a solver."""

from simplenn_jax.config.options import Flag

READING = {
    "dim": Flag(tuple, "Rows, columns and channels of an image."),
    "pixel_order": Flag(str, "row or column: how each channel plane is stored. Default row."),
    "x_key": Flag(str, "The array of images, where a file has several."),
    "y_key": Flag(str, "The array of labels; for .npy and IDX, their file."),
    "label_column": Flag(str, "A table's label column: its name, number from 0, first or last."),
    "index_base": Flag(int, "The first index of LIBSVM text, 0 or 1."),
}
INPUTS = {
    "data": Flag(str, "The training data."),
    "val": Flag(
        str,
        "Validation data, a share of DATA such as 0.1, or none. Default: DATA's own.",
    ),
    "test": Flag(str, "Test data. Default: the test part of DATA, if it has one."),
    **READING,
    "net": Flag(str, "A preset such as Swift2 or VGG11, or a .toml or .config file. Default CNN_4layers."),
    "init": Flag(str, "Start from this saved model (.safetensors, or simpleNN's .mat)."),
}

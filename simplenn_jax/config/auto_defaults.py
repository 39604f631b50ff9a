"""What `auto --help` says of the options whose defaults are not those of `train`."""

DEFAULT_SECONDS = 60.0
_BY_RULE = "chosen from the data, the time and the machine"
_RULED = "net C group first_batch flip alternate shift reflect mirror bfloat16 resize smoothing f_sample"

AUTO_DEFAULTS = dict.fromkeys(_RULED.split(), _BY_RULE) | {
    "time_max": f"{DEFAULT_SECONDS:g}",
    "solver": "fast-newton",
    "loss": "cross-entropy, or mse for regression and for an exact head",
    "estimate": "on",
    "exact_head": "on, where only the head is trained",
    "anchor": "on, for a model that was pretrained",
    "keep": "last, or gain where pretrained layers are trained",
    "calibrate": "on",
    "channel_mean": "on",
    "freeze": "0, or chosen with --pretrained",
    "horizon": "as many steps as fit the time",
    "iter_max": "none, or 15 for the head of a pretrained network",
    "epoch_max": "none",
    "GNsize": "as for train, or up to 4096 for the head of a pretrained network",
}

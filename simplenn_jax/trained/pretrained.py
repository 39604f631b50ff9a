"""A pretrained network, from a local folder or from the Hugging Face hub."""

import hashlib
import json
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from simplenn_jax.base.errors import InputError, naming
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers.raw import refuse_pointer
from simplenn_jax.trained.families import dinov2, timm_resnet, vit
from simplenn_jax.trained.families.published import Files, Json
from simplenn_jax.trained.model import Model

SUGGESTED = "facebook/dinov2-small"
_FAMILIES = (dinov2, vit, timm_resnet)
_CONFIG, _WEIGHTS, _PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
# The statuses of trouble that passes, and the seconds before each further try.
_PASSING = (408, 429, 500, 502, 503, 504)
_WAITS = (1, 2, 4)


def _download(name: str, file: str, revision: str | None) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(f"it is no folder, and no name on the hub such as {SUGGESTED}")
    try:
        import huggingface_hub as hub
    except ImportError:
        raise InputError(
            'downloading needs the extra `pretrained`; run: pip install "simplenn-jax[pretrained]"'
        ) from None
    if isinstance(cached := hub.try_to_load_from_cache(name, file, revision=revision), str):
        return Path(cached)
    try:
        # The download itself would try again for half a minute before it gave up, also without a network.
        _ask_for(hub, hub.hf_hub_url(name, file, revision=revision))
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # The hub's client has errors of many kinds.
        cause, status = str(error).strip().partition("\n")[0], _status_of(error)
        if status in _PASSING:
            raise InputError(f"the hub is busy or down (HTTP {status}); try again later") from error
        if status is not None:
            raise InputError(f"it is no folder, and the hub gives no {file} for it ({cause})") from error
        raise InputError(
            f"the hub cannot be reached ({cause}); put its {_CONFIG} and {_WEIGHTS} in a folder, and "
            "give that to --pretrained"
        ) from error


def _status_of(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _ask_for(hub: Any, url: str) -> None:
    for wait in (*_WAITS, None):
        try:
            hub.get_hf_file_metadata(url)
            return
        except Exception as error:
            if wait is None or _status_of(error) not in _PASSING:
                raise
            time.sleep(wait)


def _file(name: str, file: str, revision: str | None = None) -> Path:
    if not (folder := Path(name).expanduser()).is_dir():
        return _download(name, file, revision)
    if not (folder / file).is_file():
        raise InputError(
            f"the folder has no {file}; it needs {_CONFIG} and {_WEIGHTS}, as pickles are never loaded"
        )
    refuse_pointer(folder / file)
    return folder / file


def _family_of(config: Any) -> Any:
    known = config if isinstance(config, dict) else {}
    for family in _FAMILIES:
        if family.describes(known):
            return family
    name = known.get("architecture") or known.get("model_type")
    what = f"its architecture is {name}" if name else f"its {_CONFIG} names no architecture"
    raise InputError(f"{what}; only DINOv2, ViT and timm's plain ResNets can be built, such as {SUGGESTED}")


def load_pretrained(name: str, revision: str | None = None) -> Model:
    """The network as it was published, with a numbered label for each output."""

    def tensors() -> dict[str, np.ndarray]:
        weights = _file(name, _WEIGHTS, revision)
        check_room([weights.stat().st_size], 1, "the weights")
        return safetensors.numpy.load_file(weights)

    def preprocessor() -> Json:
        folder = Path(name).expanduser()
        is_absent = folder.is_dir() and not (folder / _PREPROCESSOR).exists()
        return {} if is_absent else dict(json.loads(_file(name, _PREPROCESSOR, revision).read_bytes()))

    with naming(f"--pretrained {name}"):
        described = _file(name, _CONFIG, revision)
        revision = described.parent.name if described.parent.parent.name == "snapshots" else None
        try:
            config = json.loads(described.read_bytes())
            net, params, preprocessing = _family_of(config).build(config, Files(tensors, preprocessor))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise InputError(
                f"its {_CONFIG} or {_WEIGHTS} is damaged, or not in float32 or float16 ({error})"
            ) from error
        with _file(name, _WEIGHTS, revision).open("rb") as file:
            origin = {
                "name": name,
                "revision": revision,
                "sha256": hashlib.file_digest(file, "sha256").hexdigest(),
            }
    labels = np.arange(net.outputs)
    return Model(net, params, labels, preprocessing, "cross-entropy", pretrained=origin, tuned=False)

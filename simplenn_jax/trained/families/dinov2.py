"""DINOv2 (Oquab and others, 2023), such as facebook/dinov2-small."""

from simplenn_jax.trained.families.encoder import Family, build_encoder
from simplenn_jax.trained.families.published import IMAGENET_DEVIATION, IMAGENET_MEAN, Files, Json, Published

_FAMILY = Family(
    title="DINOv2",
    norms=("norm1", "norm2"),
    dense=("mlp.fc1", "mlp.fc2"),
    scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    pools_patches=True,
    epsilon=1e-6,
    mean=IMAGENET_MEAN,
    deviation=IMAGENET_DEVIATION,
)


def describes(config: Json) -> bool:
    return config.get("model_type") == "dinov2"


def build(config: Json, files: Files) -> Published:
    return build_encoder(_FAMILY, config, files)

"""The vision transformer (Dosovitskiy and others, 2020), such as google/vit-base-patch16-224."""

from simplenn_jax.trained.families.encoder import Family, build_encoder
from simplenn_jax.trained.families.published import Files, Json, Published

_FAMILY = Family(
    title="a plain ViT",
    norms=("layernorm_before", "layernorm_after"),
    dense=("intermediate.dense", "output.dense"),
    scales=(None, None),
    pools_patches=False,
    epsilon=1e-12,
    mean=[0.5] * 3,
    deviation=[0.5] * 3,
)


def describes(config: Json) -> bool:
    return config.get("model_type") == "vit"


def build(config: Json, files: Files) -> Published:
    return build_encoder(_FAMILY, config, files)

"""The one way from a run folder back to its `Config` and `Inputs`."""

from simplenn_jax.base.errors import InputError
from simplenn_jax.config.config import Config, Flags
from simplenn_jax.data.load import load_dataset
from simplenn_jax.models.network.description import build
from simplenn_jax.runs.stages.load import reload
from simplenn_jax.runs.stages.reading import Reader
from simplenn_jax.store import files
from simplenn_jax.store.record import Recorded, changes_of_data
from simplenn_jax.store.storage import FORMAT_VERSION
from simplenn_jax.trained.inputs import Inputs


def _refusal(recorded: Recorded, cause: object) -> InputError:
    earlier = recorded.record["format_version"] < FORMAT_VERSION
    readers = "; an earlier release read its files, and they may read differently now" if earlier else ""
    mend = f"; to go on from its weights with other data, start a new run with --init {recorded.folder}"
    return InputError(f"{recorded.folder}: {cause}{readers}{mend}")


def resumed(
    given: Flags, recorded: Recorded, read: Reader = load_dataset, any_data: bool = False
) -> tuple[Config, Inputs]:
    """What is `given` replaces what was `recorded`. Other data is refused, unless `any_data` will do."""
    files.check_has_model(recorded.folder)
    config = recorded.config({"net": build(recorded.record["network"])} | dict(given))
    try:
        inputs = reload(config, recorded, read)
    except InputError as error:
        raise _refusal(recorded, error) from None
    changes = changes_of_data(recorded.record["data"], inputs.description)
    if changes and not any_data:
        raise _refusal(recorded, f"its data has changed: {'; '.join(changes)}")
    return config, inputs

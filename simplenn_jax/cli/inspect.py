"""simplenn inspect"""

from simplenn_jax.base.errors import naming
from simplenn_jax.cli.options import Json, Moved, RunFolder
from simplenn_jax.cli.output import percent, say, say_json, say_table, tell
from simplenn_jax.cli.session import configure_for


def inspect(
    run: RunFolder, data: Moved = None, val: Moved = None, test: Moved = None, as_json: Json = False
) -> None:
    """Write a page on a run's held-out results, mistakes, probabilities and suspect labels."""
    configure_for(None)

    from simplenn_jax.reports.inspection import inspect_run
    from simplenn_jax.reports.inspection_page import page
    from simplenn_jax.reports.predictions import table_of_outputs
    from simplenn_jax.store.files import PAGE
    from simplenn_jax.store.storage import write_atomically

    moved = {name: path for name, path in {"data": data, "val": val, "test": test}.items() if path}
    found, file = inspect_run(run, moved, tell), run / PAGE
    with naming(file):
        write_atomically(file, page(found).encode(errors="backslashreplace"))
    if as_json:
        say_json(found.summary | {"page": str(file)})
        return
    if found.estimate:
        say(found.estimate)
    if found.held_out and found.held_out.outputs:
        say(f"on {found.held_out.images} held-out images ({found.held_out.method}):")
        say_table(*table_of_outputs(found.held_out.outputs))
    if found.held_out and found.held_out.roc:
        say(f"area under the ROC curve: {found.held_out.roc.area:.3f}")
    if found.reliabilities:
        say(f"calibration error on the {found.scored_on} data: {percent(found.summary['calibration_error'])}")
    say(f"largest eigenvalue: {found.eigenvalues[0]:.3g}")
    if found.suspects:
        doubted = found.suspects.doubted
        say(f"{doubted} of {found.instances} images look more like another class than their own")
    say(f"page: {file}")

"""simplenn auto"""

from simplenn_jax.cli.train import training_command

auto = training_command(
    "Train the best model that --time_max allows (default 60 s). It chooses every setting that you leave "
    "out, whatever the defaults below say.",
    choosing=True,
)

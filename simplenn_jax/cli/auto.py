"""simplenn auto"""

from simplenn_jax.cli.train import training_command

auto = training_command(
    "Train the best model that --time_max allows. It chooses every setting that you leave out.",
    choosing=True,
)

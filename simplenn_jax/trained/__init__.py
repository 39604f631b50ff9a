"""A trained `Model`: predicting, saving and exporting it, and starting from one."""

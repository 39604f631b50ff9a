"""From a user's data to a trained classifier and its run folder."""

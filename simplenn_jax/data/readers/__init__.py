"""One reader a format. Each returns `Raw` arrays, and leaves their meaning to `load_dataset`."""

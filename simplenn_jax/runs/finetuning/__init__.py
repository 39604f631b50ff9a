"""Starting from a trained network: pretrained weights, a new head, and layers that run only once."""

"""Pretrained networks, and folders of photos."""

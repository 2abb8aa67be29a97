"""Exact risks where the masks are followed by linear layers and the squared loss."""

"""Keeping ranks in step: the handshake, its prediction, checksums, and finding lost ranks."""

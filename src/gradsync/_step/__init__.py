"""The transforms. `docs/internals.md` follows one step through these files."""

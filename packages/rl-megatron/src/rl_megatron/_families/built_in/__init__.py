"""The families that need no setting: each file here defines one, as `FAMILY`."""

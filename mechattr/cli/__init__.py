"""The `mechattr` command."""

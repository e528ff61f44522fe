"""Stubs generated from `protos/offerd/v1`."""

"""kvrelay's public Python package: the version, and the gRPC stubs in `kvrelay.v1`."""

__version__ = "0.1.0"

"""The HTTP and gRPC fronts."""

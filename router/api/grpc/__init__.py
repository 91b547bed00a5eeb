"""The public gRPC front."""

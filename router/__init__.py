"""The router: HTTP and gRPC fronts, text, routing policy and the node registry."""

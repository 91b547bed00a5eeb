"""Channels, servers and credentials, shared by the router and the nodes."""

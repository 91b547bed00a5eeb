"""The parts of check_kubernetes.py."""

"""The parts of the checks of deployments. They need only Python's standard library."""

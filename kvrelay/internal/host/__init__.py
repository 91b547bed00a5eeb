"""The CPUs, memory and signals of the machine that a process runs on."""

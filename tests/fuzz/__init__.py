"""Fuzz targets for the parsers that kvrelay has of its own.

A target is a module with `check(data)`, which raises on a fault, `SEEDS` to start from, and
`WORDS` for the fuzzer's dictionary. `python -m tests.fuzz` runs one under atheris.
"""

TARGETS = ("tool_calls", "reasoning", "safetensors_headers", "command_lines")

"""Speed, memory and quality measurements. docs/performance.md has the commands and figures."""

"""The `kvrelay` command: flags, core placement, and the processes of `serve`."""

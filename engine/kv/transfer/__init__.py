"""KV on the wire, as messages. The nodes make the calls."""

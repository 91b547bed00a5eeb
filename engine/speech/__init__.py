"""Runs Whisper's programs: from sound to the encoder's states, and from those to tokens."""

"""The bytes of a payload: its frame, bit packing and lossless codes."""

"""The TFF processes that send a codec's payloads, up to the server and down from it."""

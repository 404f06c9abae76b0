"""The arithmetic that codecs share: random draws, rotations and quantizers."""

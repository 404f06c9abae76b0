"""The codecs, one method in each file."""

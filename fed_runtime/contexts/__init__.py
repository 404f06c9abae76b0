"""The TFF execution contexts: local, native and Ray."""

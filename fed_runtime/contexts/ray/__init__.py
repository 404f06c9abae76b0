"""The Ray context. Only `entry` can be imported without Ray."""

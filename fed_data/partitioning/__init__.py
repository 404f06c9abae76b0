"""Which client, split and block each row belongs to."""

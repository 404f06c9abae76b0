"""Each family of methods: its defaults, its checks, and the parts that its options build."""

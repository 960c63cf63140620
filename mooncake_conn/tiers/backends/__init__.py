"""The tiers that come with the package. Each is found through its entry point, as a third party's is."""

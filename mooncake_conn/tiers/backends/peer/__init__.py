"""peer://: `client` reads the pool of another host from its `server`, and both speak `protocol`."""

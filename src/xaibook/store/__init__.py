"""All that is kept on disk: the long table, the caches and the recordings."""

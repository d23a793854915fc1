"""One file a stage. Each has `inputs`, all that its result depends on, and `run`, which fills a folder."""

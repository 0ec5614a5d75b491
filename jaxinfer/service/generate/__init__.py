"""A request's life in the engine: its admission, and its results on their way to the reader."""

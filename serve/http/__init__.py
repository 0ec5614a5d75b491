"""The HTTP transport: routes, connections and request bodies."""

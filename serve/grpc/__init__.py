"""jaxinfer.v1.Inference: its definition, a server and a client."""

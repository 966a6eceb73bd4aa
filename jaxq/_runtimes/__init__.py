"""Export to ONNX and LiteRT: one front end from a jaxpr to a graph, and a writer for each."""

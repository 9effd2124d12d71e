"""From a request, such as parsed JSON, to a checked call. Only making tensors imports torch."""

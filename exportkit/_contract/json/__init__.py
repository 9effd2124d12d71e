"""The contract file: a spec as versioned JSON. Nothing here imports torch."""

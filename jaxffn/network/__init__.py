"""The pure functions: params, the forward pass, and what its outputs mean."""

"""Training runs: the gradient flow and gradient descent."""

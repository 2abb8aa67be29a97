"""Training runs: the gradient flow, gradient descent and dropout SGD."""

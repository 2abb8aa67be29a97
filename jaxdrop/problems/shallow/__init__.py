"""The linear network with one hidden layer, whose minimizers and spectrum are known exactly."""

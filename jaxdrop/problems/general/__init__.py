"""The normal spectrum of any smooth risk, from its gradient alone."""

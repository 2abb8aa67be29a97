"""The Hessian of any smooth risk: its factorisations, its normal spectrum, and the verdict."""

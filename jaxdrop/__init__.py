"""The exact convergence rate of dropout training, by eigenvalue and by simulation."""

import importlib
from typing import Any

from jaxdrop.dynamics.constraints import Ball, Box
from jaxdrop.dynamics.descent import gradient_descent
from jaxdrop.dynamics.flow import gradient_flow
from jaxdrop.dynamics.sgd import Training, dropout_sgd
from jaxdrop.dynamics.trajectory import Trajectory
from jaxdrop.filters.bernoulli import DropBlock, DropConnect, Dropout
from jaxdrop.filters.custom import Custom
from jaxdrop.filters.cutout import Cutout
from jaxdrop.filters.gaussian import Correlated, Gaussian
from jaxdrop.filters.interface import Masks
from jaxdrop.filters.mixture import Mixture
from jaxdrop.numerics.chebyshev import Chebyshev
from jaxdrop.numerics.status import Result, Status, StatusError
from jaxdrop.problems.interface import AbstractProblem, risk
from jaxdrop.problems.linear.deep import DeepLinear
from jaxdrop.problems.linear.readout import LinearReadout
from jaxdrop.problems.linear.tree import Tree, regular_tree
from jaxdrop.problems.monte_carlo import (
    estimate_gradient,
    estimate_hvp,
    estimate_risk,
    sample_masks,
)
from jaxdrop.problems.network import Network
from jaxdrop.problems.results import Mode, Part, Rate, Spectrum
from jaxdrop.problems.sampled import Sampled, sampled
from jaxdrop.problems.sampling import Estimate
from jaxdrop.problems.shallow.geometry import Geometry, geometry
from jaxdrop.problems.shallow.minimizers import minimum_risk, sample_minimizer, sample_weights
from jaxdrop.problems.shallow.nearest import (
    NearestMinimizer,
    distance_to_minimizers,
    nearest_minimizer,
)
from jaxdrop.problems.shallow.problem import ShallowLinear
from jaxdrop.problems.shallow.weights import Weights, balance, imbalance
from jaxdrop.problems.shallow.whitening import Predictor, Whitening, unwhiten, whiten
from jaxdrop.rates.complexity import SampleComplexity, edge_update_probability, sample_complexity
from jaxdrop.rates.descent import DescentRate, descent_rate
from jaxdrop.rates.eigenvalue import general_spectrum, normal_spectrum, sharp_rate, slowest_mode
from jaxdrop.rates.noisy import RateFit, fit_rate
from jaxdrop.rates.published import WindowFit, explicit_rate, window_fit
from jaxdrop.rates.simulation.witness import SimulatedRate, simulated_rate
from jaxdrop.rates.tree import (
    TreeBounds,
    TreeLimit,
    conserved_quantities,
    sample_tree_weights,
    tree_bounds,
    tree_limit,
)
from jaxdrop.rates.variation import (
    BestKeepProb,
    RateSpread,
    Slowdown,
    best_keep_prob,
    rate_spread,
    slowdown,
)
from jaxdrop.rates.verification import Verification, verify
from jaxdrop.training.balancing import Balancing, balancing_rate
from jaxdrop.training.noise_floor import Floor, noise_floor
from jaxdrop.training.stability import StableStep, stable_step
from jaxdrop.training.time_to import TimeTo, time_to

__version__ = "0.4.0"
__all__ = [
    "AbstractProblem",
    "Balancing",
    "Ball",
    "BestKeepProb",
    "Box",
    "Chebyshev",
    "Correlated",
    "Custom",
    "Cutout",
    "DeepLinear",
    "DescentRate",
    "DropBlock",
    "DropConnect",
    "Dropout",
    "Estimate",
    "Floor",
    "Gaussian",
    "Geometry",
    "LinearReadout",
    "Masks",
    "Mixture",
    "Mode",
    "NearestMinimizer",
    "Network",
    "Part",
    "Predictor",
    "Rate",
    "RateFit",
    "RateSpread",
    "Result",
    "SampleComplexity",
    "Sampled",
    "ShallowLinear",
    "SimulatedRate",
    "Slowdown",
    "Spectrum",
    "StableStep",
    "Status",
    "StatusError",
    "TimeTo",
    "Training",
    "Trajectory",
    "Tree",
    "TreeBounds",
    "TreeLimit",
    "Verification",
    "Weights",
    "Whitening",
    "WindowFit",
    "balance",
    "balancing_rate",
    "best_keep_prob",
    "conserved_quantities",
    "descent_rate",
    "distance_to_minimizers",
    "dropout_sgd",
    "edge_update_probability",
    "estimate_gradient",
    "estimate_hvp",
    "estimate_risk",
    "explicit_rate",
    "fit_rate",
    "general_spectrum",
    "geometry",
    "gradient_descent",
    "gradient_flow",
    "imbalance",
    "minimum_risk",
    "nearest_minimizer",
    "noise_floor",
    "normal_spectrum",
    "rate_spread",
    "regular_tree",
    "risk",
    "sample_complexity",
    "sample_masks",
    "sample_minimizer",
    "sample_tree_weights",
    "sample_weights",
    "sampled",
    "sharp_rate",
    "simulated_rate",
    "slowdown",
    "slowest_mode",
    "stable_step",
    "time_to",
    "tree_bounds",
    "tree_limit",
    "unwhiten",
    "verify",
    "whiten",
    "window_fit",
]


def __getattr__(name: str) -> Any:
    """`sweep` and the subpackages load on first use, since pandas and Matplotlib are slow to."""
    if name == "sweep":
        return importlib.import_module("jaxdrop.sweeps").sweep
    if name in ("approximation", "clustering", "data", "diagnostics", "plots", "sweeps"):
        return importlib.import_module(f"jaxdrop.{name}")
    raise AttributeError(f"module 'jaxdrop' has no attribute {name!r}")

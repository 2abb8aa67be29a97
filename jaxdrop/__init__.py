"""The exact convergence rate of dropout training, by eigenvalue and by simulation."""

from jaxdrop.dynamics.descent import gradient_descent
from jaxdrop.dynamics.flow import gradient_flow
from jaxdrop.dynamics.trajectory import Trajectory
from jaxdrop.filters.bernoulli import DropConnect, Dropout
from jaxdrop.numerics.chebyshev import Chebyshev
from jaxdrop.numerics.status import Result, Status, StatusError
from jaxdrop.problems.interface import AbstractProblem, risk
from jaxdrop.problems.results import Mode, Part, Rate, Spectrum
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
from jaxdrop.rates.descent import DescentRate, descent_rate
from jaxdrop.rates.eigenvalue import normal_spectrum, sharp_rate, slowest_mode
from jaxdrop.rates.published import WindowFit, explicit_rate, window_fit
from jaxdrop.rates.simulation import SimulatedRate, simulated_rate
from jaxdrop.rates.variation import (
    BestKeepProb,
    RateSpread,
    Slowdown,
    best_keep_prob,
    rate_spread,
    slowdown,
)
from jaxdrop.rates.verification import Verification, verify

__all__ = [
    "AbstractProblem",
    "BestKeepProb",
    "Chebyshev",
    "DescentRate",
    "DropConnect",
    "Dropout",
    "Geometry",
    "Mode",
    "NearestMinimizer",
    "Part",
    "Predictor",
    "Rate",
    "RateSpread",
    "Result",
    "ShallowLinear",
    "SimulatedRate",
    "Slowdown",
    "Spectrum",
    "Status",
    "StatusError",
    "Trajectory",
    "Verification",
    "Weights",
    "Whitening",
    "WindowFit",
    "balance",
    "best_keep_prob",
    "descent_rate",
    "distance_to_minimizers",
    "explicit_rate",
    "geometry",
    "gradient_descent",
    "gradient_flow",
    "imbalance",
    "minimum_risk",
    "nearest_minimizer",
    "normal_spectrum",
    "rate_spread",
    "risk",
    "sample_minimizer",
    "sample_weights",
    "sharp_rate",
    "simulated_rate",
    "slowdown",
    "slowest_mode",
    "unwhiten",
    "verify",
    "whiten",
    "window_fit",
]

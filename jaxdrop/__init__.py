"""The exact convergence rate of dropout training, by eigenvalue and by simulation."""

from jaxdrop.dynamics.descent import gradient_descent
from jaxdrop.dynamics.flow import gradient_flow
from jaxdrop.dynamics.trajectory import Trajectory
from jaxdrop.filters.bernoulli import DropConnect, Dropout
from jaxdrop.numerics.chebyshev import Chebyshev
from jaxdrop.numerics.status import Result, Status, StatusError
from jaxdrop.problems.interface import AbstractProblem, risk
from jaxdrop.problems.results import Mode, Part, Rate, Spectrum
from jaxdrop.problems.shallow.minimizers import minimum_risk, sample_minimizer, sample_weights
from jaxdrop.problems.shallow.problem import ShallowLinear
from jaxdrop.problems.shallow.weights import Weights, balance, imbalance
from jaxdrop.problems.shallow.whitening import Predictor, Whitening, unwhiten, whiten
from jaxdrop.rates.descent import DescentRate, descent_rate
from jaxdrop.rates.eigenvalue import normal_spectrum, sharp_rate, slowest_mode
from jaxdrop.rates.published import WindowFit, explicit_rate, window_fit
from jaxdrop.rates.simulation import SimulatedRate, simulated_rate
from jaxdrop.rates.verification import Verification, verify

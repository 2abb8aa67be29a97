"""Measurements along training, after Taborsky (2022). None of them predicts generalisation."""

from jaxdrop.diagnostics import families
from jaxdrop.diagnostics.bregman import (
    Split,
    accuracy_normal_split,
    bregman_loss,
    cumulant_gaps,
    fisher_rao_capacity,
    fit_and_regulariser,
)
from jaxdrop.diagnostics.features import FeatureCurve, feature_curve, flatness
from jaxdrop.diagnostics.lengthening import (
    gaussian_lengthening,
    mean_gaussian_norm,
    sphere_lengthening,
)
from jaxdrop.diagnostics.limod import limod, variance_prior
from jaxdrop.diagnostics.noise import GradientNoise, example_noise, mask_noise
from jaxdrop.diagnostics.spectrum import (
    TopEigenvalues,
    eigenvalue_drift,
    top_eigenvalues,
    top_eigenvalues_along,
)
from jaxdrop.diagnostics.trace import SpectrumTrace, spectrum_trace
from jaxdrop.diagnostics.transport import Transport, printed_prediction, transport

__all__ = [
    "FeatureCurve",
    "GradientNoise",
    "SpectrumTrace",
    "Split",
    "TopEigenvalues",
    "Transport",
    "accuracy_normal_split",
    "bregman_loss",
    "cumulant_gaps",
    "eigenvalue_drift",
    "example_noise",
    "families",
    "feature_curve",
    "fisher_rao_capacity",
    "fit_and_regulariser",
    "flatness",
    "gaussian_lengthening",
    "limod",
    "mask_noise",
    "mean_gaussian_norm",
    "printed_prediction",
    "spectrum_trace",
    "sphere_lengthening",
    "top_eigenvalues",
    "top_eigenvalues_along",
    "transport",
    "variance_prior",
]

"""Networks that stay accurate under dropout, from chapter 4 of Senén Cerdà (2023)."""

from jaxdrop.approximation.audit import Audit, audit, realisations
from jaxdrop.approximation.blow_up import BlowUp, UnitBlowUp, copies_needed
from jaxdrop.approximation.coefficients import law_coefficients, subset_coefficients
from jaxdrop.approximation.first_layer import FirstLayer
from jaxdrop.approximation.models import AbstractRandomModel, DropoutModel
from jaxdrop.approximation.perceptron import Perceptron
from jaxdrop.approximation.search import AccurateTree, accurate_tree
from jaxdrop.approximation.trees import DropoutTree

__all__ = [
    "AbstractRandomModel",
    "AccurateTree",
    "Audit",
    "BlowUp",
    "DropoutModel",
    "DropoutTree",
    "FirstLayer",
    "Perceptron",
    "UnitBlowUp",
    "accurate_tree",
    "audit",
    "copies_needed",
    "law_coefficients",
    "realisations",
    "subset_coefficients",
]

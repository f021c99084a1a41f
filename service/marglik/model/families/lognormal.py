"""Responses whose logarithm is normal. The inverse link of the predictor is the median."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np

from marglik.design.design import Design
from marglik.design.support import POSITIVE_REALS
from marglik.model.families.base import NormalResidual, SymbolValues, Y
from marglik.model.families.expressions import NORMAL_SD as SD
from marglik.model.families.gaussian import Gaussian
from marglik.model.families.kernels import DensityKernel
from marglik.model.links import SymbolicPredictor
from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.symbolic import Expr


class Lognormal(Gaussian):
    support = replace(POSITIVE_REALS, allows_censoring=True)
    links = ("log",)
    options = ("censoring", "residual_correlation")
    mean_shift = 0.5 * SD**2

    kernels: ClassVar = {"log": DensityKernel.LOGNORMAL_LOG}
    is_unimodal = is_concave = has_quadratic_variance = True

    @property
    def is_quadratic(self) -> bool:
        return self.spec.censoring is None

    @property
    def latent_variance(self) -> Expr:
        return SD**2

    def sample(self, rng: np.random.Generator, predictor: SymbolicPredictor, inputs: SymbolValues) -> np.ndarray:
        return rng.lognormal(*evaluate_expressions([predictor.log_mean, SD], inputs))

    def build_mean(self, predictor: SymbolicPredictor) -> Expr:
        return predictor.mean * sym.exp(self.mean_shift)

    def build_variance(self, predictor: SymbolicPredictor) -> Expr:
        return self.build_mean(predictor) ** 2 * sym.expm1(SD**2)

    @property
    def normal_residual(self) -> NormalResidual:
        return self

    def build_standardised_residual(self, predictor: SymbolicPredictor) -> tuple[Expr, Expr]:
        return predictor.build_log_ratio(sym.log(Y)) * (-1 / SD), -sym.log(SD) - sym.log(Y)

    def build_mean_given_residual(self, predictor: SymbolicPredictor, residual: Expr, explained: Expr) -> Expr:
        return predictor.mean * sym.exp(SD * residual + self.mean_shift * (1 - explained))

    def compute_response_correlation(self, correlation: np.ndarray, inputs: SymbolValues) -> np.ndarray:
        return np.expm1(correlation * inputs[SD] ** 2) / math.expm1(inputs[SD] ** 2)

    def has_reliable_curvature(self, values: Mapping[str, float]) -> bool:
        return True

    def build_saturated_log_densities(self) -> tuple[Expr, ...]:
        return super().build_saturated_log_densities()  # it is written in terms of the standardised residual

    def build_surrogate_log_densities(self, predictor: SymbolicPredictor) -> tuple[Expr, ...]:
        return ()  # the density is already least squares in log(median / y)

    def compute_rounding_scales(self, design: Design, values: Mapping[str, float]) -> np.ndarray:
        return np.abs(np.log(design.y)) / (4 * values["sd(residual)"])

    def compute_initial_mean(self, design: Design) -> np.ndarray:
        return design.y

    def compute_initial_parameters(self, design: Design, mean: np.ndarray) -> list[float]:
        return [math.sqrt(np.mean(np.log(design.y[mean > 0] / mean[mean > 0]) ** 2) / 2)]

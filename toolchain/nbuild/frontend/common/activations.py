"""Activation functions, as expressions."""

import math

from nbuild.ir.expr import Expr, call, clamp, where


def relu(x: Expr) -> Expr:
    return call("max", x, 0)


def leaky_relu(x: Expr, slope: Expr | float) -> Expr:
    return where(x < 0, x * slope, x)


def thresholded_relu(x: Expr, threshold: float) -> Expr:
    return where(x > threshold, x, 0)


def elu(x: Expr, alpha: float) -> Expr:
    return where(x < 0, call("expm1", x) * alpha, x)


def celu(x: Expr, alpha: float) -> Expr:
    return where(x < 0, call("expm1", x / alpha) * alpha, x)


def selu(x: Expr, alpha: float, gamma: float) -> Expr:
    return elu(x, alpha) * gamma


def hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return clamp(x * alpha + beta, 0, 1)


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def swish(x: Expr, alpha: float) -> Expr:
    return x * call("sigmoid", x if alpha == 1 else x * alpha)


def softplus(x: Expr) -> Expr:
    return relu(x) + call("log1p", call("exp", -call("abs", x)))


def softsign(x: Expr) -> Expr:
    return x / (call("abs", x) + 1)


def mish(x: Expr) -> Expr:
    return x * call("tanh", softplus(x))


def gelu(x: Expr, is_approximate: bool = False) -> Expr:
    if is_approximate:
        return x * 0.5 * (call("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (call("erf", x * math.sqrt(0.5)) + 1)

"""Exponential smoothing for all series at once: a bank of structural models, weighed by each window itself.

A model is a Gaussian process: noise, a wandering level, a damped trend and slowly changing seasons, on the
values or on their logarithms. With its rows ordered newest first and the horizon last, the Cholesky factor of
its covariance turns a window into independent surprises z, and the forecast is linear in z:

    covariance = [[A, 0], [B, C]] [[A, 0], [B, C]]'      z = inverse(A) window      forecast = B z

A shorter history is just fewer z, so one set of matrices serves series of any length. The z also give each
model's likelihood for the window, which weighs the forecasts. Training only searches for the models to keep.
"""

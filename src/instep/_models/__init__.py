"""Forecasting models and the engines that compute them. Nothing here knows about ranks or files."""

"""The forecasting job: from data and settings to a run's folder, and from that folder to forecasts."""

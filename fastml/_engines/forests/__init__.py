"""What forests do besides averaging: isolating rows, quantiles, importances, proximities and filling gaps."""

"""The methods, advantage estimators and optimizers that keys can name."""

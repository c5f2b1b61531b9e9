"""The Bayesian Interchange Format: networks of discrete variables and tables, as text."""

"""The real protocol code on a simulated network, in virtual time. A seed fixes everything that happens."""

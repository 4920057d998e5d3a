"""What estimators share: input conversion, fitted state and base classes."""

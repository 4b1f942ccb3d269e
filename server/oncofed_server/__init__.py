"""The coordinator: gateway, round driver, weighting and model store."""

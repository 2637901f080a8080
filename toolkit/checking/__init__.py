"""Runs a whole program under the checker, for `fxpasses check`."""

"""Pallas kernels. Importing Pallas is slow, so nothing imports this package until it is named."""

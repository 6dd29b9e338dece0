"""Indexed WebDataset tars, and the loader that reads them."""

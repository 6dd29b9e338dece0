"""The steps behind the assets, and what receipts say about them. Nothing here knows Dagster."""

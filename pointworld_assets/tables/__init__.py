"""The tables: schemas, rows, Parquet, SQL and splits."""

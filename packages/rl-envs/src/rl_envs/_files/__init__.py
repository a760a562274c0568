"""Rows of JSON, CSV and Parquet files. Each row is decoded when it is asked for."""

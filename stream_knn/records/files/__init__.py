"""Files of records, read a part at a time: CSV, TSV, JSON Lines, Parquet and MessagePack."""

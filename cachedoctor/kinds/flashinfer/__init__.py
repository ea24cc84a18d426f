"""FlashInfer's cache, and the tables in which the engines keep its tuning results."""

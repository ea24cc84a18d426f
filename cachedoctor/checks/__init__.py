"""Judgements: from the model to findings."""

"""Inference: fitting parameters, and abducting what was not observed of each unit."""

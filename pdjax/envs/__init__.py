"""Environments behind one protocol. An engine is imported only when it is used."""

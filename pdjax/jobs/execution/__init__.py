"""How a job reaches devices, the clock and the disk: alone, in a batch, or resumed."""

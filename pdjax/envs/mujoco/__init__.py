"""Tasks made of a MuJoCo model and a few functions, on native MuJoCo and on MJX."""

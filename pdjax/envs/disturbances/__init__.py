"""What a real robot meets and a plain simulation lacks: pushes, noise, other masses."""

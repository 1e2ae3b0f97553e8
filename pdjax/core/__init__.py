"""Pure building blocks that every algorithm shares."""

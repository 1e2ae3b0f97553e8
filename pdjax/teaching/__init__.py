"""Teams that learn and teach, and models of other agents."""

"""Pure building blocks that every algorithm shares."""

from pdjax.core import losses as losses

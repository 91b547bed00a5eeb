"""Reading weights, and rounding them to the precision that they are held in."""

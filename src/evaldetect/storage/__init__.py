"""Safe writes, and the formats that results are saved in."""

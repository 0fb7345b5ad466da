"""A job described once, its back ends, and the plan of its memory and time."""
